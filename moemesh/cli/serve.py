"""`moemesh serve`."""

import argparse
import gc
import os
import signal
import sys
import time

import moemesh
from moemesh.cli.flags import add_flags, add_load_flags, given_keywords, load_engine
from moemesh.serve.settings import SETTINGS, Settings

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    add_load_flags(parser)
    add_flags(parser, "server", SETTINGS.values())


def serve(arguments: argparse.Namespace) -> None:
    if arguments.positional_model:
        arguments.model = arguments.positional_model
    keywords = given_keywords(arguments, SETTINGS)
    keywords.setdefault("api_key", os.environ.get("MOEMESH_API_KEY"))
    keywords.setdefault("admin_key", os.environ.get("MOEMESH_ADMIN_KEY"))

    settings = Settings.from_keywords(keywords)  # before the model loads, which can take long
    if not arguments.process_id and not arguments.detect_cluster:  # only process 0 listens
        settings.check_ports()

    with load_engine(arguments) as engine:
        engine.warm_up()
        gc.freeze()  # or each full collection would walk all of JAX, and stall every stream for a tenth of a second
        with moemesh.Server(engine, **keywords) as server:
            if not settings.is_loopback and not settings.api_key:
                print("moemesh: warning: anyone who can reach this host can use it; set --api-key", file=sys.stderr)
            _wait_for_signal(f"Serving HTTP at {server.url} and gRPC at {server.grpc_address}")


def _wait_for_signal(announcement: str) -> None:
    """Prints the announcement, and returns at the first SIGTERM or SIGINT. A second one ends the process at once."""
    received: list[int] = []
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, lambda number, frame: received.append(number))
    print(announcement, flush=True)

    while not received:
        time.sleep(0.05)

    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_DFL)
    print("Finishing the requests in hand", file=sys.stderr, flush=True)
