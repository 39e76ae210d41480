"""Converts the values of SGLang's and vLLM's flags for speculation. `combined.py` puts them together."""

from moemesh import checks
from moemesh.cli.parsing.readers import json_object
from moemesh.cli.parsing.rows import Many, NoEffect
from moemesh.engine.argument_checks import Speculation
from moemesh.errors import InputError, brief

# SGLang runs a model's own head under EAGLE. To vLLM, `eagle` is only a head of EAGLE's own.
_WAYS: dict[str, Speculation] = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "mtp": "mtp",
    "nextn": "mtp",
    "eagle": "mtp",
    "standalone": "draft",
    "draft_model": "draft",
}
_FIELDS = ("method", "model", "num_speculative_tokens")


def algorithm(flag: str, text: str) -> Speculation:
    name = text.lower()
    if name.endswith("_mtp"):  # vLLM's older names, such as deepseek_mtp
        return "mtp"
    if name in _WAYS and (name != "eagle" or flag.startswith("--speculative-algo")):
        return _WAYS[name]
    raise InputError(
        f"{flag} {brief(text)} is not supported: moemesh guesses with a model's own MTP layers, a small model or "
        "n-grams; see --speculate"
    )


def config(flag: str, text: str) -> Many:
    fields = json_object(flag, text)
    model = fields.get("model")
    if model is not None and not isinstance(model, str):
        raise InputError(f"{flag}.model must be a hub id, a folder or a URL")
    if model in ("ngram", "[ngram]"):
        fields.setdefault("method", "ngram")
        model = None

    method = fields.get("method") or ("draft_model" if model else "without a method")
    chosen = Many(way_to_guess=algorithm(flag, str(method)))
    if model:
        chosen["draft_model"] = model
    if "num_speculative_tokens" in fields:
        chosen["guess_count"] = checks.integer(f"{flag}.num_speculative_tokens", fields["num_speculative_tokens"], 1)
    chosen.idle_fields = [field for field in fields if field not in _FIELDS]
    return chosen


def branches(flag: str, text: str) -> Many:
    if text != "1":
        raise NoEffect("guesses form a chain, and not a tree")
    return Many()
