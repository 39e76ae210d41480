"""The tokens that the files beside a vocabulary declare, read in the order in which transformers reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from moemesh.errors import CheckpointError, brief
from moemesh.files import read_json_object

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA_KEYS = ("extra_special_tokens", "additional_special_tokens")  # the second is the older name


@dataclass(frozen=True)
class DeclaredTokens:
    named: dict[str, str]  # `bos_token`, `eos_token` and the like
    numbered: list[AddedToken]  # in the order of their ids; these replace the vocabulary's own of the same text
    special: list[AddedToken]  # added only if no added token has that text


def read_declared_tokens(folder: Path, config: Mapping[str, Any]) -> DeclaredTokens:
    """`config` is the content of `tokenizer_config.json`."""
    legacy = read_json_object(folder / "special_tokens_map.json", optional=True)
    if "added_tokens_decoder" in config:
        settings = dict(config)
        numbered = _from_decoder(config["added_tokens_decoder"], folder / "tokenizer_config.json")
    else:
        settings = {**config, **legacy}
        numbered = _from_legacy_file(folder / "added_tokens.json", settings)
    named = {name: token.content for name, token in (_named(legacy) | _named(settings)).items()}
    return DeclaredTokens(named, numbered, [*_named(settings).values(), *_extra(settings)])


def _from_decoder(decoder: Any, origin: Path) -> list[AddedToken]:
    try:
        entries = sorted(decoder.items(), key=lambda entry: int(entry[0]))
        return [_added_token(fields) for _, fields in entries]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"{origin}: added_tokens_decoder must map ids to objects with a token's content, not {brief(decoder)}"
        ) from None


def _from_legacy_file(path: Path, settings: Mapping[str, Any]) -> list[AddedToken]:
    ids = read_json_object(path, optional=True)
    if not all(isinstance(token_id, int) for token_id in ids.values()):
        raise CheckpointError(f"{path} must map each token's text to its id, not {brief(ids)}")
    special = {token.content for token in [*_named(settings).values(), *_extra(settings)]}
    return [AddedToken(text, special=text in special) for text in sorted(ids, key=ids.__getitem__)]


def _named(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        values |= settings["extra_special_tokens"]
    order = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token", *values]
    return {name: _special_token(values[name]) for name in order if _is_token(values.get(name))}


def _extra(settings: Mapping[str, Any]) -> list[AddedToken]:
    for key in _EXTRA_KEYS:
        if settings.get(key) and isinstance(settings[key], list):
            return [_special_token(value) for value in settings[key] if _is_token(value)]
    return []


def _is_token(value: object) -> bool:
    """Tokens are written as strings or as objects. Flags such as `add_bos_token` have names like theirs."""
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _special_token(value: str | dict[str, Any]) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value}
    return _added_token({**fields, "special": True})


def _added_token(fields: Mapping[str, Any]) -> AddedToken:
    if not isinstance(fields["content"], str):
        raise TypeError
    return AddedToken(fields["content"], **{flag: bool(fields[flag]) for flag in _FLAGS if flag in fields})
