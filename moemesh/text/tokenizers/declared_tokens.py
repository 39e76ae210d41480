"""The tokens that the files beside a vocabulary declare, read in the order in which transformers reads them."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken

from moemesh.errors import CheckpointError, brief
from moemesh.files import read_json_object
from moemesh.type_aliases import Json, JsonObject

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA_KEYS = ("extra_special_tokens", "additional_special_tokens")  # the second is the older name


@dataclass(frozen=True)
class DeclaredTokens:
    named: dict[str, str]  # `bos_token`, `eos_token` and the like
    numbered: list[AddedToken]  # in the order of their ids; these replace the vocabulary's own of the same text
    special: list[AddedToken]  # added only if no added token has that text


def read_declared_tokens(folder: Path, config: JsonObject) -> DeclaredTokens:
    """`config` is the content of `tokenizer_config.json`. Older checkpoints keep their tokens in two further files."""
    legacy = read_json_object(folder / "special_tokens_map.json", optional=True)
    if "added_tokens_decoder" in config:
        settings = config
        numbered = _from_decoder(config["added_tokens_decoder"], folder / "tokenizer_config.json")
    else:
        settings = config | legacy
        numbered = _from_legacy_file(folder / "added_tokens.json", settings)

    named_tokens = _named_tokens(legacy) | _named_tokens(settings)
    named = {name: token.content for name, token in named_tokens.items()}
    return DeclaredTokens(named, numbered, _special_tokens(settings))


def _from_decoder(decoder: Json, origin: Path) -> list[AddedToken]:
    try:
        entries = sorted(decoder.items(), key=lambda entry: int(entry[0]))
        return [_added_token(fields) for _, fields in entries]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"{origin}: added_tokens_decoder must map ids to objects with a token's content, not {brief(decoder)}"
        ) from None


def _from_legacy_file(path: Path, settings: JsonObject) -> list[AddedToken]:
    ids = read_json_object(path, optional=True)
    if not all(isinstance(token_id, int) for token_id in ids.values()):
        raise CheckpointError(f"{path} must map each token's text to its id, not {brief(ids)}")

    special = {token.content for token in _special_tokens(settings)}
    texts = sorted(ids, key=ids.__getitem__)
    return [AddedToken(text, special=text in special) for text in texts]


def _special_tokens(settings: JsonObject) -> list[AddedToken]:
    return [*_named_tokens(settings).values(), *_unnamed_tokens(settings)]


def _named_tokens(settings: JsonObject) -> dict[str, AddedToken]:
    """The special tokens that have a name, with the standard ones first."""
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        values |= settings["extra_special_tokens"]

    tokens = {}
    for name in (*_STANDARD_NAMES, *values):
        if _is_token(values.get(name)):
            tokens[name] = _special_token(values[name])
    return tokens


def _unnamed_tokens(settings: JsonObject) -> list[AddedToken]:
    for key in _EXTRA_KEYS:
        values = settings.get(key)
        if values and isinstance(values, list):
            return [_special_token(value) for value in values if _is_token(value)]
    return []


def _is_token(value: object) -> bool:
    """Tokens are written as strings or as objects. Flags such as `add_bos_token` have names like theirs."""
    text = value.get("content") if isinstance(value, dict) else value
    return isinstance(text, str)


def _special_token(value: str | JsonObject) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value}
    return _added_token({**fields, "special": True})


def _added_token(fields: JsonObject) -> AddedToken:
    if not isinstance(fields["content"], str):
        raise TypeError
    flags = {flag: bool(fields[flag]) for flag in _FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags)
