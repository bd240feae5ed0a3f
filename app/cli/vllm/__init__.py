"""This package reads the words of `loraplex serve`, which may be ours, vLLM's, or a mixture.

`table` says what becomes of each of vLLM's flags and variables, and `translation` applies it.
"""
