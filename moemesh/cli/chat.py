"""`moemesh generate` and `moemesh chat`."""

import argparse
import sys
from typing import Any

import moemesh
from moemesh.cli.flags import SAMPLING_FLAGS, given, load_engine, report
from moemesh.errors import InputError


def generate(arguments: argparse.Namespace) -> None:
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise InputError("the prompt is empty")
    if arguments.raw and arguments.system:
        raise InputError("--system needs the chat template, so it cannot go with --raw")
    messages = [*_system_message(arguments), {"role": "user", "content": prompt}]
    options = _sampling_options(arguments)
    with load_engine(arguments) as engine:
        _print_reply(engine, prompt if arguments.raw else messages, options)


def chat(arguments: argparse.Namespace) -> None:
    options = _sampling_options(arguments)
    history = _system_message(arguments)
    with load_engine(arguments) as engine:
        if sys.stdin.isatty():
            print("Ctrl-C stops a reply, /reset forgets the conversation, and Ctrl-D quits.", file=sys.stderr)
        while (line := _read_line()) not in (None, "/quit", "/exit"):
            if line == "/reset":
                history = _system_message(arguments)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, _print_reply(engine, asked, options).message]
                except KeyboardInterrupt:
                    print()
                except InputError as error:
                    if not sys.stdin.isatty():
                        raise
                    report(error)


def _print_reply(engine: "moemesh.Engine", prompt: Any, options: dict[str, Any]) -> "moemesh.Completion":
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    is_reasoning = False
    for delta in engine.stream(prompt, **options):
        if delta.reasoning:
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            is_reasoning = True
        if is_reasoning and (delta.text or delta.completion):
            print(end="\n\n", file=sys.stderr, flush=True)
            is_reasoning = False
        print(delta.text, end="\n" if delta.completion else "", flush=True)
    assert delta.completion is not None
    return delta.completion


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _read_standard_input() -> str:
    from moemesh.files import MAX_TEXT_BYTES, decode_text

    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "standard input", InputError)


def _system_message(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def _sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from moemesh.engine.requests.options import resolve_options

    options = given(arguments, SAMPLING_FLAGS)
    resolve_options(options, defaults={}, vocab_size=0)  # so that a bad one is refused before the model loads
    return options
