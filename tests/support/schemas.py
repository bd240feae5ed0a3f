"""Schemas that are expensive for llguidance, each in its own way."""


def chain_of_arrays(length):
    """Its compiler recurses once for each link."""
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def optional_properties(count, prefix="p"):
    """The time to compile it grows with the square of `count`."""
    properties = {f"{prefix}{i}": {"type": "null"} for i in range(count)}
    return {"type": "object", "properties": properties}


def forced_text(items):
    """After one free choice, it forces 3 kB of text for each item."""
    text = {"type": "array", "minItems": items, "items": {"const": "xy " * 1000}}
    properties = {"a": {"type": "boolean"}, "b": text}
    return {"type": "object", "properties": properties, "required": ["a", "b"]}
