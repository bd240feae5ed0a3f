"""This package finds adapters in folders, in object stores and on the Hub, without torch."""
