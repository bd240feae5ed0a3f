"""This package runs schemas, grammars and chat templates in processes that can be killed.

`client.py` is the way in. `fork_server.py` and `work.py` are what those processes run.
"""
