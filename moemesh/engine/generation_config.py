"""Reads a checkpoint's generation_config.json as the defaults of a request's options."""

from collections.abc import Mapping
from typing import Any

from moemesh import checks
from moemesh.engine.options import MAX_TOKEN_ID, check_options
from moemesh.errors import CheckpointError, InputError, brief

# The option that each field sets.
_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "suppress_tokens",
}
# Fields that change what transformers writes and that have no option here, with the values that switch them off.
_UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "min_length": (0, 1),
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "exponential_decay_length_penalty": (),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_FILTERS: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}


def checkpoint_defaults(generation_config: Mapping[str, Any], origin: str = "generation_config.json") -> dict[str, Any]:
    """The options that a generation_config.json sets. Unless it asks for sampling, decoding is greedy."""
    given = {key: value for key, value in generation_config.items() if value is not None}
    try:
        defaults = _read_options(given)
        _refuse_unsupported(given, samples=bool(defaults.get("temperature")))
    except InputError as error:
        raise CheckpointError(f"{origin}: {error}") from None
    return defaults


def _read_options(given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, name in _OPTIONS.items():
        try:
            defaults |= check_options({name: given.get(key)}, MAX_TOKEN_ID + 1)
        except InputError as error:
            raise error if key == name else InputError(f"{key}: {error}") from None
    if "do_sample" in given:
        samples = checks.loose_flag("do_sample", given["do_sample"])
        defaults["temperature"] = defaults.get("temperature", 1.0) if samples else 0.0
    return defaults


def _refuse_unsupported(given: dict[str, Any], *, samples: bool) -> None:
    unsupported = _UNSUPPORTED_FIELDS | (_UNSUPPORTED_FILTERS if samples else {})
    if "min_new_tokens" in given:  # transformers then ignores it
        del unsupported["min_length"]
    for key, off in unsupported.items():
        if key in given and given[key] not in off:
            raise InputError(f"{key}={brief(given[key])} is not supported; remove it from a local copy of the model")
