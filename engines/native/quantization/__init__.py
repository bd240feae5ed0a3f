"""Reads quantised checkpoints into the classes of `weights`. There is one file for each format."""
