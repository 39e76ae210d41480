"""Writes what follows from the declarations of options, arguments and settings, but cannot be computed at run time.

That is the static types in moemesh/keywords.py, the options in moemesh.proto with the modules that protoc makes of it,
and the tables in docs/api.md. Run it after a change to a declaration or to moemesh.proto. It needs `uv` on the PATH.
"""

import re
import subprocess
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from moemesh.declarations import Declaration, Integer
from moemesh.engine.arguments import ENGINE_ARGS, LOAD_KEYWORDS
from moemesh.engine.requests.options import CHAT_OPTIONS, OPTIONS
from moemesh.serve.settings import SETTINGS
from moemesh.text.grammars.schemas import Schema

ROOT = Path(__file__).parents[1]
KEYWORDS = Path("moemesh/keywords.py")
PROTO = Path("moemesh/serve/proto/moemesh.proto")
DOCS = Path("docs/api.md")
LINE_LENGTH = 120
# The modules that protoc makes need a protobuf at least as new as its own, so its version is pinned.
PROTOC = ["uv", "tool", "run", "--from", "grpcio-tools==1.81.1", "python", "-m", "grpc_tools.protoc"]

PROTO_TYPES: dict[object, str] = {
    bool: "optional bool",
    int: "optional uint32",
    float: "optional double",
    str: "optional string",
    tuple[str, ...]: "repeated string",
    frozenset[int]: "repeated uint32",
    Mapping[int, float]: "map<uint32, double>",
}
JSON_TYPES = (Schema, Mapping[str, object])  # they travel as JSON text
WRITTEN_BY_HAND = ("tools", "tool_choice")  # in moemesh.proto, where they take several fields

KEYWORDS_TEMPLATE = '''\
# Written by scripts/generate_options.py from the declarations. Do not edit it.
"""The keyword arguments of the public calls, for editors and type checkers.

The classes named `Single...` lack `n`. A call that fits one gives a single completion for each prompt.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from moemesh.type_aliases import JsonObject

if TYPE_CHECKING:
    import numpy as np
    from jax.typing import DTypeLike

    from moemesh.sharding import Placement

type Int = int | np.integer
type Float = float | np.floating | np.integer


class PydanticModel(Protocol):
    def model_json_schema(self) -> JsonObject: ...


class LoadKeywords(TypedDict, total=False):
{arguments}


class ServerKeywords(TypedDict, total=False):
{settings}


class _RequestKeywords(TypedDict, total=False):
{options}


class SingleKeywords(_RequestKeywords, total=False):
{shared_options}


class SamplingKeywords(SingleKeywords, total=False):
{n}


class SingleChatKeywords(SingleKeywords, total=False):
{chat_options}


class ChatKeywords(SingleChatKeywords, SamplingKeywords):
    """What `chat` and `stream` take."""


class SingleLoadAndSamplingKeywords(LoadKeywords, _RequestKeywords):
    """What `moemesh.generate` takes, without `n`."""


class LoadAndSamplingKeywords(SingleLoadAndSamplingKeywords, total=False):
    """What `moemesh.generate` takes."""

{n}
'''


def main() -> None:
    for path, text in generated_files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
    subprocess.run([*PROTOC, "-I.", "--python_out=.", "--pyi_out=.", str(PROTO)], cwd=ROOT, check=True)


def generated_files() -> dict[Path, str]:
    """The text that each file should have, by its path in the repository."""
    proto = (ROOT / PROTO).read_text(encoding="utf-8")
    proto = replace_part(proto, "options", proto_fields(OPTIONS.values()))
    plain_chat_options = [option for option in CHAT_OPTIONS.values() if option.name not in WRITTEN_BY_HAND]
    proto = replace_part(proto, "chat options", proto_fields(plain_chat_options))

    options_table = table("Option", OPTIONS.values())
    chat_options_table = table("Only in a chat", CHAT_OPTIONS.values())
    docs = (ROOT / DOCS).read_text(encoding="utf-8")
    docs = replace_part(docs, "arguments", f"\n{table('Argument', ENGINE_ARGS.values())}\n")
    docs = replace_part(docs, "options", f"\n{options_table}\n\n{chat_options_table}\n")

    return {KEYWORDS: keywords_module(), PROTO: proto, DOCS: docs}


def replace_part(text: str, name: str, part: str) -> str:
    """Replaces the lines between the one that says "BEGIN name" and the one that says "END name"."""
    begin = text.index("\n", text.index(f"BEGIN {name}"))
    end = text.rindex("\n", 0, text.index(f"END {name}"))
    return f"{text[:begin]}\n{part}{text[end:]}"


def keywords_module() -> str:
    shared = [option for name, option in OPTIONS.items() if name in LOAD_KEYWORDS]  # `load` takes more values of these
    others = [option for name, option in OPTIONS.items() if name not in LOAD_KEYWORDS and name != "n"]
    return KEYWORDS_TEMPLATE.format(
        arguments=typed_keys(LOAD_KEYWORDS.values(), none_is_unset=False),
        settings=typed_keys(SETTINGS.values(), none_is_unset=False),
        options=typed_keys(others, none_is_unset=True),
        shared_options=typed_keys(shared, none_is_unset=True),
        n=typed_keys([OPTIONS["n"]], none_is_unset=True),
        chat_options=typed_keys(CHAT_OPTIONS.values(), none_is_unset=True),
    )


def typed_keys(declarations: Iterable[Declaration], *, none_is_unset: bool) -> str:
    """The body of a TypedDict. Editors show the string that follows each key."""
    lines = []
    for declaration in declarations:
        accepted = accepted_type(declaration)
        if none_is_unset and not accepted.endswith("| None"):
            accepted += " | None"
        lines.append(f"    {declaration.name}: {accepted}")
        lines += wrap(f'"""{declaration.plain_help}"""', prefix="    ")
    return "\n".join(lines)


def accepted_type(declaration: Declaration) -> str:
    """The type that callers may pass, as source text. The checks take NumPy's numbers too."""
    if declaration.accepts:
        source = declaration.accepts
    elif isinstance(declaration.annotation, type):
        source = declaration.annotation.__name__
    else:
        source = str(declaration.annotation).replace("collections.abc.", "")
    source = re.sub(r"\bint\b", "Int", source)
    return re.sub(r"\bfloat\b", "Float", source)


def proto_fields(declarations: Iterable[Declaration]) -> str:
    numbered: dict[int, Declaration] = {}
    for declaration in declarations:
        if declaration.proto is None or declaration.proto in numbered:
            raise ValueError(f"the option {declaration.name} needs a proto= number that no other field has")
        numbered[declaration.proto] = declaration

    lines = []
    for number, declaration in sorted(numbered.items()):
        lines += wrap(declaration.plain_help, prefix="  // ")
        note = "  // a JSON object" if declaration.value_type in JSON_TYPES else ""
        lines.append(f"  {proto_type(declaration)} {declaration.name} = {number};{note}")
    return "\n".join(lines)


def proto_type(declaration: Declaration) -> str:
    check = declaration.check
    if declaration.value_type in JSON_TYPES:
        return "optional string"
    if isinstance(check, Integer) and check.low < 0:
        return "optional int64"
    if isinstance(check, Integer) and check.high >= 2**32:
        return "optional uint64"
    return PROTO_TYPES[declaration.value_type]


def table(heading: str, declarations: Iterable[Declaration]) -> str:
    lines = [f"| {heading} | Default | Meaning |", "|---|---|---|"]
    for declaration in declarations:
        lines.append(f"| `{declaration.name}` | {declaration.default_text} | {declaration.help} |")
    return "\n".join(lines)


def wrap(text: str, prefix: str) -> list[str]:
    return textwrap.wrap(text, LINE_LENGTH, initial_indent=prefix, subsequent_indent=prefix)


if __name__ == "__main__":
    main()
