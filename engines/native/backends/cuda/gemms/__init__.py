"""The base GEMMs: one file for each kind of weight, and `dispatch`, which chooses."""
