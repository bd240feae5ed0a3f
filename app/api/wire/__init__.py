"""The request bodies, one file for each family of routes."""
