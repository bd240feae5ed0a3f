"""How far `priority` goes. It orders one tenant's own requests, and a lower value goes first."""

URGENT_LEAD = 15
"""A tenant's most urgent requests get this many turns for each one that goes round all of them.

No request may starve, because it can hold pages or an adapter's place that it need not give up
until it has sampled a token, and other tenants wait for those.
"""
