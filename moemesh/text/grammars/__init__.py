"""Structured output, which llguidance enforces.

`schemas.py` checks a user's JSON Schema. `simple_schemas.py` rewrites it in the keywords that llguidance knows, with
the help of `schema_edits.py`, `references.py`, `string_formats.py` and `patterns.py` (over `pattern_syntax.py`).
`lark.py` joins schemas, regexes and markers into one grammar, and `constraint.py` follows a completion through that
grammar and says which tokens may come next.
"""
