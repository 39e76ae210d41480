"""Varied JSON Schemas whose values have a bounded length, and a tool to declare."""

import random

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -40, "maximum": 900},
    {"type": "integer", "minimum": 0, "maximum": 50, "multipleOf": 5},
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
    {"enum": ["red", "緑", 'a "b"', 2.5, None]},
    {"const": {"fixed": [1, "x"]}},
]


def bounded_schema(seed):
    choose = random.Random(seed)

    def value(depth):
        kind = choose.choice(["leaf", "leaf", "object", "array", "either", "reference"]) if depth else "leaf"
        if kind == "array":
            return {"type": "array", "items": value(depth - 1), "minItems": choose.randint(0, 1), "maxItems": 2}
        if kind == "either":
            return {"anyOf": [value(depth - 1), value(depth - 1)]}
        if kind == "reference":
            return {"$ref": "#/$defs/shared"}
        return record(depth - 1) if kind == "object" else choose.choice(LEAVES)

    def record(depth):
        keys = choose.sample(["a", "id", "größe", "x_y"], choose.randint(1, 3))
        properties = {key: value(depth) for key in keys}
        needed = keys[: choose.randint(0, len(keys))]
        return {"type": "object", "properties": properties, "required": needed, "additionalProperties": False}

    return record(2) | {"$defs": {"shared": choose.choice(LEAVES)}}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
