"""Names for values whose type cannot be known, because they come from outside or have no fixed shape."""

from typing import Any

type Json = Any  # a value as `json.loads` gives it, not yet checked
type JsonObject = dict[str, Json]
type PyTree = Any  # arrays, or what stands for them, in any nesting that JAX can flatten
