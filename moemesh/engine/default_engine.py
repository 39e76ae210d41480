"""`moemesh.generate`, which loads an engine on first use and keeps it for the next call."""

import os
import threading
from typing import Any, NamedTuple, Unpack, overload

from moemesh import checks
from moemesh.declarations import shows_keywords
from moemesh.defaults import DEFAULT_MODEL
from moemesh.engine.arguments import LOAD_DEFAULTS
from moemesh.engine.engine import Engine, core_of
from moemesh.engine.loading.load import load
from moemesh.engine.requests.options import OPTIONS, UNSET_OPTIONS
from moemesh.engine.requests.prompt_options import PromptOptions, merge_options
from moemesh.engine.requests.prompts import ManyPrompts, OnePrompt, as_list, is_batch
from moemesh.engine.results import Completion
from moemesh.errors import InputError
from moemesh.keywords import LoadAndSamplingKeywords, SingleLoadAndSamplingKeywords

type ModelName = str | os.PathLike[str]  # a hub id, a folder or a URL


class _Kept(NamedTuple):
    loaded_with: dict[str, object]  # the model, and every argument of `load` that shapes the engine
    engine: Engine


_lock = threading.Lock()
_kept: list[_Kept] = []  # at most one


@overload
def generate(
    prompts: OnePrompt, model: ModelName = DEFAULT_MODEL, **keywords: Unpack[SingleLoadAndSamplingKeywords]
) -> Completion: ...
@overload
def generate(
    prompts: ManyPrompts, model: ModelName = DEFAULT_MODEL, **keywords: Unpack[SingleLoadAndSamplingKeywords]
) -> list[Completion]: ...
@overload  # with `n`, `options`, an array, or a list that mixes text and token ids
def generate(
    prompts: Any,
    model: ModelName = DEFAULT_MODEL,
    options: PromptOptions | None = None,
    **keywords: Unpack[LoadAndSamplingKeywords],
) -> Any: ...
@shows_keywords(LOAD_DEFAULTS | UNSET_OPTIONS)
def generate(
    prompts: Any, model: str | os.PathLike[str] = DEFAULT_MODEL, options: PromptOptions | None = None, **keywords: Any
) -> object:
    """`load(model).generate(prompts, options, **keywords)`. The arguments of `load` can be among the keywords."""
    if isinstance(model, list | tuple | dict):
        raise InputError("the second argument of moemesh.generate is the model; pass each prompt's own as options=")
    checks.known_names("option", keywords, [*OPTIONS, *LOAD_DEFAULTS])

    # A name that both take goes to the request, so that a new value for it loads nothing.
    shared = {name: value for name, value in keywords.items() if name in OPTIONS}
    if isinstance(shared.get("speculate"), str):  # the way to guess is the engine's
        del shared["speculate"]
    arguments = {name: value for name, value in keywords.items() if name not in shared}
    given = as_list(prompts)
    merge_options(shared, options, len(given) if is_batch(given) else 1)  # refuses a bad list before the model loads

    source = os.fspath(model) if isinstance(model, os.PathLike) else model
    wanted = {"model": source, **LOAD_DEFAULTS, **arguments}
    del wanted["progress"]  # it changes nothing in the engine

    with _lock:
        if not _has_running_engine(wanted):
            _kept.clear()  # first, since there may not be room for two
            _kept.append(_Kept(wanted, load(model, **arguments)))
        engine = _kept[0].engine
    return engine.generate(prompts, options, **shared)


def _has_running_engine(loaded_with: dict[str, object]) -> bool:
    if not _kept:
        return False
    kept = _kept[0]
    return kept.loaded_with == loaded_with and not core_of(kept.engine).has_stopped
