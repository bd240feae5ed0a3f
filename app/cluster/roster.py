"""This module tells an ingress which replicas are running.

Ray tells only the router, which it builds inside the ingress's process and does not hand to the
ingress. So the router writes here. It cannot keep the names in its own module, of which Ray makes
a copy.
"""

names: list[str] | None = None
"""These are sorted. This is None until Ray has built the router."""
