"""The check's own steps. Their files are not named test_*, so only the check collects them.

They serve with whatever `tensorrt_llm` can be imported, and do not know whether it is the real one.
What they pass to `record_property` appears on the page.
"""
