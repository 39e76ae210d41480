"""`moemesh convert`."""

import argparse
import logging

from moemesh.cli.flags import add_flags
from moemesh.defaults import CHECKPOINT_FORMATS
from moemesh.engine.arguments import ENGINE_ARGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder or a URL")
    parser.add_argument("destination", help="a new or empty folder")
    add_flags(parser, "model", [ENGINE_ARGS["revision"]])
    parser.add_argument("--to", choices=CHECKPOINT_FORMATS, help="default: the format that the model is not in")


def convert(arguments: argparse.Namespace) -> None:
    from moemesh.convert.conversion import convert_checkpoint

    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of each feature that is not used
    print(convert_checkpoint(arguments.model, arguments.destination, to=arguments.to, revision=arguments.revision))
