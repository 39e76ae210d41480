"""Reads a checkpoint's generation_config.json as the defaults of a request's options."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moemesh import checks
from moemesh.convert.model_files import ModelFiles
from moemesh.engine.requests.options import ANY_VOCAB_SIZE, check_options
from moemesh.errors import CheckpointError, InputError, brief
from moemesh.model.config import Config
from moemesh.text.tokenizer import Tokenizer

FILE_NAME = "generation_config.json"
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

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationConfig:
    options: dict[str, Any]  # unless the file asks for sampling, decoding is greedy
    eos_token_ids: frozenset[int]
    refusal: str | None  # why nothing can be generated as the file asks. Logits and embeddings do not depend on it

    @classmethod
    def read(cls, files: ModelFiles, config: Config, tokenizer: Tokenizer | None) -> "GenerationConfig":
        if files.exists(FILE_NAME):
            generation = Config(files.read_json(FILE_NAME), files.label(FILE_NAME))
        else:
            generation = _legacy_fields(config)
        options, unsupported = read_fields(generation.fields, generation.origin)
        refusal = None
        if unsupported:
            refusal = f"{generation.origin}: {unsupported} is not supported; to generate, remove it from a local copy"
            logger.warning("%s", refusal)
        ends = generation.integers("eos_token_id") or config.text_model().integers("eos_token_id")
        if tokenizer:
            ends = [*ends, *tokenizer.eos_token_ids]
        elif options.pop("stop", None):  # every request would be refused
            logger.warning("%s: stop_strings are ignored, because the checkpoint has no tokenizer", generation.origin)
        return cls(options, frozenset(ends), refusal)


def read_fields(fields: Mapping[str, Any], origin: str = FILE_NAME) -> tuple[dict[str, Any], str | None]:
    """The options that they set, and the first setting that no option stands for."""
    given = {key: value for key, value in fields.items() if value is not None}
    try:
        options = _read_options(given)
    except InputError as error:
        raise CheckpointError(f"{origin}: {error}") from None
    return options, _first_unsupported(given, samples=bool(options.get("temperature")))


def _legacy_fields(config: Config) -> Config:
    """With no generation_config.json, transformers finds its fields in config.json, and the outer ones come first."""
    outer = {name: value for name, value in config.fields.items() if value is not None}
    fields = {**config.section("text_config").fields, **outer}
    if not fields.get("do_sample"):  # then nobody chose these: transformers once saved its own defaults here
        fields |= dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    return Config(fields, config.origin)


def _read_options(given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, name in _OPTIONS.items():
        try:
            defaults |= check_options({name: given.get(key)}, ANY_VOCAB_SIZE)
        except InputError as error:
            raise error if key == name else InputError(f"{key}: {error}") from None
    if "do_sample" in given:
        samples = checks.loose_flag("do_sample", given["do_sample"])
        defaults["temperature"] = defaults.get("temperature", 1.0) if samples else 0.0
    return defaults


def _first_unsupported(given: dict[str, Any], *, samples: bool) -> str | None:
    unsupported = _UNSUPPORTED_FIELDS | (_UNSUPPORTED_FILTERS if samples else {})
    if "min_new_tokens" in given:  # transformers then ignores it
        del unsupported["min_length"]
    for key, off in unsupported.items():
        if key in given and given[key] not in off:
            return f"{key}={brief(given[key])}"
    return None
