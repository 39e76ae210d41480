"""Structured output, which llguidance enforces.

`schemas.py` checks a user's JSON Schema. `simple_schemas.py` rewrites it in the keywords that llguidance knows,
with the help of `references.py` and `patterns.py`. `lark.py` joins schemas, regexes and markers into one grammar, and
`constraint.py` follows a completion through that grammar and says which tokens may come next.
"""
