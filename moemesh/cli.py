"""The `moemesh` command."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import moemesh
from moemesh.defaults import DEFAULT_MODEL, DTYPES
from moemesh.errors import InputError, MoemeshError

if TYPE_CHECKING:
    from moemesh.engine.engine import Engine

# Each flag is the keyword of the same name, with its argparse settings.
LOAD_FLAGS: dict[str, dict[str, Any]] = {
    "model": {"help": f"a hub id or a folder (default: {DEFAULT_MODEL})"},
    "devices": {"type": int, "help": "use the first N devices; on CPU they are virtual (default: all)"},
    "tp": {"type": int, "help": "devices that split attention and dense layers (default: 1)"},
    "dtype": {"choices": DTYPES, "help": "default: bfloat16"},
    "redundant_experts": {"type": int, "help": "spare slots in each layer, for replicas"},
    "placement": {"metavar": "FILE", "help": "a saved placement"},
    "max_context": {"type": int, "help": "most tokens in a prompt and its reply together"},
    "cache_tokens": {"type": int, "help": "size of the KV cache"},
    "max_batch_tokens": {"type": int, "help": "most tokens in one step of one data row"},
    "max_sequences": {"type": int, "help": "most sequences running in one data row"},
    "random_weights": {"action": "store_true", "help": "build from config.json alone"},
    "drop_page_cache": {"action": "store_true", "help": "drop the files from the page cache after loading"},
    "kernels": {"help": "auto (default), xla, or another of the choices in docs/api.md"},
}
SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "most new tokens"},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "min_p": {"type": float},
    "seed": {"type": int},
    "stop": {"action": "append", "metavar": "TEXT", "help": "a stop string; may be repeated"},
    "ignore_eos": {"action": "store_true"},
    "presence_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "repetition_penalty": {"type": float},
}


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="moemesh: %(message)s")
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")  # a terminal may lack some of a reply's characters
    try:
        arguments = _parser().parse_args(argv)
        arguments.run(arguments)
    except MoemeshError as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return 141
    return 0


def _generate(arguments: argparse.Namespace) -> None:
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise InputError("the prompt is empty")
    if arguments.raw and arguments.system:
        raise InputError("--system needs the chat template, so it cannot go with --raw")
    messages = [*_system_message(arguments), {"role": "user", "content": prompt}]
    options = _sampling_options(arguments)
    with _load(arguments) as engine:
        _print_reply(engine, prompt if arguments.raw else messages, options)


def _chat(arguments: argparse.Namespace) -> None:
    options, history = _sampling_options(arguments), _system_message(arguments)
    with _load(arguments) as engine:
        if sys.stdin.isatty():
            print("Ctrl-C stops a reply, /reset forgets the conversation, and Ctrl-D quits.", file=sys.stderr)
        while (line := _read_line()) not in (None, "/quit", "/exit"):
            if line == "/reset":
                history = _system_message(arguments)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, {"role": "assistant", "content": _print_reply(engine, asked, options)}]
                except KeyboardInterrupt:
                    print()
                except InputError as error:
                    if not sys.stdin.isatty():
                        raise
                    _report(error)


def _bench(arguments: argparse.Namespace) -> None:
    from moemesh.engine.bench import Workload

    workloads = [
        Workload(size, arguments.prompt_tokens, arguments.new_tokens, arguments.runs) for size in arguments.batch
    ]
    with _load(arguments) as engine:
        results = [workload.measure(engine) for workload in workloads]
        if arguments.json:
            print(json.dumps({"kernels": engine.stats().kernels, "results": results}))
            return
        print(f"{engine}\nkernels: {engine.stats().kernels}\nbatch  prefill tokens/s  decode tokens/s")
        for result in results:
            print("{batch:5}  {prefill_tokens_per_second:16.1f}  {decode_tokens_per_second:15.1f}".format(**result))


def _print_reply(engine: "Engine", prompt: Any, options: dict[str, Any]) -> str:
    pieces = []
    for delta in engine.stream(prompt, **options):
        pieces.append(delta.text)
        print(delta.text, end="\n" if delta.completion else "", flush=True)
    return "".join(pieces)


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


def _system_message(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def _load(arguments: argparse.Namespace) -> "Engine":
    return moemesh.load(**_given(arguments, LOAD_FLAGS))


def _sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from moemesh.engine.options import resolve_options

    options = _given(arguments, SAMPLING_FLAGS)
    resolve_options(options, defaults={}, vocab_size=0)  # so that a bad one is refused before the model loads
    return options


def _given(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(arguments, name)) is not None}


def _report(error: MoemeshError) -> None:
    print("moemesh: error:", *str(error).split(), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"moemesh: error: {message}; see `{self.prog} --help`\n")

    def add_flags(self, title: str, flags: dict[str, dict[str, Any]]) -> None:
        group = self.add_argument_group(title)
        for name, settings in flags.items():
            metavar = {int: {"metavar": "N"}, float: {"metavar": "X"}}.get(settings.get("type", str), {})
            group.add_argument("--" + name.replace("_", "-"), **{**metavar, **settings})


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="moemesh", description="Run Mixture-of-Experts language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=moemesh.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any, summary: str) -> _Parser:
        # An abbreviation that works today would break when a later release adds a similar flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        command.add_flags("model", LOAD_FLAGS)
        return command

    generate = add_command("generate", _generate, "Stream the answer to one prompt.")
    generate.add_argument("prompt", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text; apply no chat template")
    for command in (generate, add_command("chat", _chat, "Hold a conversation in the terminal.")):
        command.add_argument("--system", metavar="TEXT", help="a system message")
        command.add_flags("sampling", SAMPLING_FLAGS)

    bench = add_command("bench", _bench, "Measure prefill and decode speed on random prompts.")
    bench.add_argument("--batch", type=int, nargs="+", default=[1, 16], metavar="N", help="default: 1 16")
    bench.add_argument("--prompt-tokens", type=int, default=128, metavar="N", help="default: 128")
    bench.add_argument("--new-tokens", type=int, default=32, metavar="N", help="default: 32")
    bench.add_argument("--runs", type=int, default=3, metavar="N", help="the median is shown (default: 3)")
    bench.add_argument("--json", action="store_true", help="print JSON")
    return parser
