"""`moemesh.generate`, which loads an engine on first use and keeps it for the next call."""

import os
import threading
from typing import Any

from moemesh import checks
from moemesh.defaults import DEFAULT_MODEL
from moemesh.engine.arguments import LOAD_DEFAULTS
from moemesh.engine.engine import Engine, core_of
from moemesh.engine.loading.load import load
from moemesh.engine.requests.options import OPTION_NAMES

_lock = threading.Lock()
_kept: list[tuple[object, Engine]] = []  # at most one, with the arguments that it was loaded with


def generate(prompts: Any, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Any:
    """`load(model).generate(prompts, **options)`. The arguments of `load` can be among the options."""
    load_defaults = LOAD_DEFAULTS
    checks.known_names("option", options, [*OPTION_NAMES, *load_defaults])
    # A name that both take goes to the request, so that a new value for it loads nothing.
    arguments = {name: options.pop(name) for name in load_defaults if name in options and name not in OPTION_NAMES}
    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    wanted = source, load_defaults | arguments | {"progress": None}
    with _lock:
        if not _kept or _kept[0][0] != wanted or core_of(_kept[0][1]).has_stopped:
            _kept.clear()  # first, since there may not be room for two
            _kept.append((wanted, load(model, **arguments)))
        engine = _kept[0][1]
    return engine.generate(prompts, **options)
