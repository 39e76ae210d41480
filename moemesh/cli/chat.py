"""`moemesh generate` and `moemesh chat`."""

import argparse
import sys

import moemesh
from moemesh.cli.flags import add_flags, add_load_flags, given_keywords, load_engine, print_error
from moemesh.engine.requests.options import ANY_VOCAB_SIZE, OPTIONS, resolve_options
from moemesh.errors import InputError
from moemesh.files import MAX_TEXT_BYTES, decode_text
from moemesh.type_aliases import JsonObject


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text; apply no chat template")
    add_chat_arguments(parser)


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_load_flags(parser)
    add_flags(parser, "sampling", OPTIONS.values())


def generate(arguments: argparse.Namespace) -> None:
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise InputError("the prompt is empty")
    if arguments.raw and arguments.system:
        raise InputError("--system needs the chat template, so it cannot go with --raw")
    messages = [*_opening_messages(arguments), {"role": "user", "content": prompt}]
    options = _sampling_options(arguments)

    with load_engine(arguments) as engine:
        _print_reply(engine, prompt if arguments.raw else messages, options)


def chat(arguments: argparse.Namespace) -> None:
    options = _sampling_options(arguments)
    history = _opening_messages(arguments)

    with load_engine(arguments) as engine:
        if sys.stdin.isatty():
            print("Ctrl-C stops a reply, /reset forgets the conversation, and Ctrl-D quits.", file=sys.stderr)
        while True:
            line = _read_line()
            if line is None or line in ("/quit", "/exit"):
                return
            if line == "/reset":
                history = _opening_messages(arguments)
            elif line:
                history = _take_turn(engine, history, line, options)


def _take_turn(engine: "moemesh.Engine", history: list[JsonObject], line: str, options: JsonObject) -> list[JsonObject]:
    """Prints the reply to a line, and returns the longer history. A turn that fails leaves the history as it was."""
    messages = [*history, {"role": "user", "content": line}]
    try:
        reply = _print_reply(engine, messages, options)
    except KeyboardInterrupt:
        print()
        return history
    except InputError as error:
        if not sys.stdin.isatty():  # nobody is there to try again
            raise
        print_error(error)
        return history
    return [*messages, reply.message]


def _print_reply(engine: "moemesh.Engine", prompt: str | list[JsonObject], options: JsonObject) -> moemesh.Completion:
    """Streams a reply. Its reasoning goes to standard error, so that a pipe gets only the answer."""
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
    """Returns None at the end of the input."""
    try:
        line = input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None
    return line.removeprefix("\ufeff").strip()


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    return decode_text(data, "standard input", InputError)


def _opening_messages(arguments: argparse.Namespace) -> list[JsonObject]:
    if arguments.system:
        return [{"role": "system", "content": arguments.system}]
    return []


def _sampling_options(arguments: argparse.Namespace) -> JsonObject:
    options = given_keywords(arguments, OPTIONS)
    resolve_options(options, defaults={}, vocab_size=ANY_VOCAB_SIZE)  # refuses a bad one before the model loads
    return options
