"""Adapter files to validated weights, and who is resident."""
