"""The `moemesh` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import moemesh
from moemesh.cli import chat, diagnostics
from moemesh.cli import serve as serve_command
from moemesh.cli.flags import ALIASES, LOAD_FLAGS, SAMPLING_FLAGS, SERVE_FLAGS, report
from moemesh.defaults import CHECK_STAGES, CHECKPOINT_FORMATS
from moemesh.errors import MoemeshError


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="moemesh: %(message)s")
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")  # a terminal may lack some of a reply's characters
    try:
        arguments = _parser().parse_args(argv)
        arguments.run(arguments)
    except MoemeshError as error:
        report(error)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return 141
    return 0


def _convert(arguments: argparse.Namespace) -> None:
    from moemesh.convert.conversion import convert_checkpoint

    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of each feature that is not used
    print(convert_checkpoint(arguments.model, arguments.destination, to=arguments.to, revision=arguments.revision))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"moemesh: error: {message}; see `{self.prog} --help`\n")

    def add_flags(self, title: str, flags: dict[str, dict[str, Any]]) -> None:
        group = self.add_argument_group(title)
        for name, settings in flags.items():
            metavar = {int: {"metavar": "N"}, float: {"metavar": "X"}}.get(settings.get("type", str), {})
            group.add_argument("--" + name.replace("_", "-"), *ALIASES.get(name, ()), **{**metavar, **settings})


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="moemesh", description="Run Mixture-of-Experts language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=moemesh.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any, summary: str, flags: dict[str, Any] = LOAD_FLAGS) -> _Parser:
        # An abbreviation that works today would break when a later release adds a similar flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        command.add_flags("model and mesh", flags)
        return command

    generate = add_command("generate", chat.generate, "Stream the answer to one prompt.")
    generate.add_argument("prompt", help="the text, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text; apply no chat template")
    for command in (generate, add_command("chat", chat.chat, "Hold a conversation in the terminal.")):
        command.add_argument("--system", metavar="TEXT", help="a system message")
        command.add_flags("sampling", SAMPLING_FLAGS)

    serve = add_command("serve", serve_command.serve, "Serve a model over gRPC and OpenAI's HTTP API.")
    serve.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    serve.add_flags("server", SERVE_FLAGS)

    bench = add_command("bench", diagnostics.bench, "Measure prefill and decode speed on random prompts.")
    bench.add_argument("--batch", type=int, nargs="+", default=[1, 16], metavar="N", help="default: 1 16")
    bench.add_argument("--prompt-tokens", type=int, default=128, metavar="N", help="default: 128")
    bench.add_argument("--new-tokens", type=int, default=32, metavar="N", help="default: 32")
    bench.add_argument("--runs", type=int, default=3, metavar="N", help="the median is shown (default: 3)")

    summary = "Say whether a model fits some GPUs, from its config."
    plan = add_command("plan", diagnostics.plan, summary, measuring.PLAN_FLAGS)
    plan.add_argument("model", help="a hub id, a folder, a URL or a config file")

    flags = {name: LOAD_FLAGS[name] for name in ("devices", "kernels")}
    selftest = add_command("selftest", diagnostics.selftest, "Check and time each kernel on these devices.", flags)
    selftest.add_argument("--scale", type=int, metavar="N", help="of the inputs (default: 16, and 2 on CPU)")
    for command in (bench, plan, selftest):
        command.add_argument("--json", action="store_true", help="print JSON")

    check = add_command("gpu-check", diagnostics.gpu_check, "Check and time moemesh on one GPU, and write a report.", {})
    check.add_argument("--stages", nargs="+", choices=CHECK_STAGES, default=CHECK_STAGES, help="default: all")
    check.add_argument("--layers", type=int, metavar="N", help="of the timed model (default: all 48)")
    check.add_argument("--out", default="gpu-check", metavar="FOLDER", help="for the report (default: gpu-check)")
    check.add_argument("--small", action="store_true", help="scale everything down, so that it runs on a CPU")

    convert = add_command("convert", _convert, "Convert safetensors to an Orbax checkpoint, or back.", {})
    convert.add_argument("model", help="a hub id, a folder or a URL")
    convert.add_argument("destination", help="a new or empty folder")
    convert.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of a hub id (default: main)")
    convert.add_argument("--to", choices=CHECKPOINT_FORMATS, help="default: the format that the model is not in")
    return parser
