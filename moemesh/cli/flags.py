"""Makes flags from the declarations of arguments, options and settings, and reads their values back."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from typing import Any, get_origin

import moemesh
from moemesh.declarations import Declaration, OneOf
from moemesh.engine.arguments import ENGINE_ARGS

_PEERS_HELP = (
    "SGLang's and vLLM's flags work too, such as --model-path, --tp-size, --tensor-parallel-size and --max-model-len. "
    "The manual's flags.md lists them."
)


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def number_or_name(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def add_flags(
    parser: argparse.ArgumentParser, title: str, declarations: Iterable[Declaration]
) -> "argparse._ArgumentGroup":
    """Adds a flag for each declaration that asks for one. The default is left to the code that gets the keyword."""
    group = parser.add_argument_group(title)
    for declaration in declarations:
        flag = declaration.flag
        if flag is None:
            continue
        names = [flag_name(declaration.name)]
        if flag.alias:
            names.append(flag.alias)
        help_text = declaration.plain_help.replace("%", "%%")
        value_type = declaration.value_type

        if value_type is bool and declaration.default:
            group.add_argument(*names, action=argparse.BooleanOptionalAction, help=help_text)
        elif value_type is bool:
            group.add_argument(*names, action="store_true", help=help_text)
        elif flag.may_be_bare:
            group.add_argument(*names, type=number_or_name, nargs="?", const=True, metavar=flag.metavar, help=help_text)
        elif value_type is int or flag.metavar == "N":
            group.add_argument(*names, type=int, metavar="N", help=help_text)
        elif value_type is float:
            group.add_argument(*names, type=float, metavar="X", help=help_text)
        elif get_origin(value_type) is tuple:
            group.add_argument(*names, action="append", metavar=flag.metavar, help=f"{help_text}. May be repeated")
        elif isinstance(declaration.check, OneOf):
            group.add_argument(*names, choices=declaration.check.choices, help=help_text)
        else:
            group.add_argument(*names, metavar=flag.metavar, help=help_text)
    return group


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `load_engine` reads, and `--config`. `parsing/` reads that one and the adapters."""
    group = add_flags(parser, "model and mesh", ENGINE_ARGS.values())
    adapters_help = "adapters to load at the start: folders, hub ids or URLs in PEFT's format"
    group.add_argument("--lora-paths", dest="adapters", nargs="+", metavar="NAME=PATH", help=adapters_help)

    group = parser.add_argument_group("launch scripts", _PEERS_HELP)
    group.add_argument("--config", metavar="FILE", help="YAML or JSON, from long flag names to values. Flags here win")


def given_values(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of these flags as keyword arguments, without those that have no value."""
    values = vars(arguments)
    return {name: values[name] for name in names if values[name] is not None}


def given_keywords(arguments: argparse.Namespace, declared: Mapping[str, Declaration]) -> dict[str, Any]:
    """Returns the values of the flags that `add_flags` made from these declarations."""
    names = [name for name, declaration in declared.items() if declaration.flag]
    return given_values(arguments, names)


def load_engine(arguments: argparse.Namespace) -> "moemesh.Engine":
    return moemesh.load(**given_keywords(arguments, ENGINE_ARGS), **given_values(arguments, ["adapters"]))


def print_error(error: moemesh.MoemeshError) -> None:
    """Prints an error to standard error, on one line."""
    print("moemesh: error:", *str(error).split(), file=sys.stderr)
