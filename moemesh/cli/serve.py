"""`moemesh serve`."""

import argparse
import gc
import os
import signal
import sys
import time
from typing import Any

import moemesh
from moemesh.cli.flags import SERVE_FLAGS, given, load_engine


def serve(arguments: argparse.Namespace) -> None:
    from moemesh.serve.settings import Settings

    arguments.model = arguments.positional_model or arguments.model
    settings: dict[str, Any] = {name: os.environ.get(f"MOEMESH_{name.upper()}") for name in ("api_key", "admin_key")}
    settings |= given(arguments, SERVE_FLAGS)
    checked = Settings.from_keywords(settings)
    if not arguments.process_id and not arguments.detect_cluster:  # only process 0 listens
        checked.check_ports()
    with load_engine(arguments) as engine:
        engine.warm_up()
        gc.freeze()  # or each full collection would walk all of JAX, and stall every stream for a tenth of a second
        with moemesh.Server(engine, **settings) as server:
            if not checked.is_loopback and not checked.api_key:
                print("moemesh: warning: anyone who can reach this host can use it; set --api-key", file=sys.stderr)
            _wait_for_signal(f"Serving HTTP at {server.url} and gRPC at {server.grpc_address}")


def _wait_for_signal(announcement: str) -> None:
    """A second one ends the process at once."""
    received = list[int]()
    stops = (signal.SIGTERM, signal.SIGINT)
    for number in stops:
        signal.signal(number, lambda number, frame: received.append(number))
    print(announcement, flush=True)
    while not received:
        time.sleep(0.05)
    for number in stops:
        signal.signal(number, signal.SIG_DFL)
    print("Finishing the requests in hand", file=sys.stderr, flush=True)
