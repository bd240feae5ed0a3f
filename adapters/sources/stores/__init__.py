"""This package serves adapters from object stores, through local copies of their files."""
