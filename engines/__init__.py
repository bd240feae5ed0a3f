"""Tokens in, tokens out. Nothing here knows about HTTP or text."""
