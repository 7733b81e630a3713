SCHEMA = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "maxLength": 5},
        "count": {"type": "integer", "minimum": -3, "maximum": 40},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["item", "count"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["S", "M"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
