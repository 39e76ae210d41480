"""A reader's machine, on which the manual's examples run as they are written.

Two things differ: tiny models stand in the hub's cache under the published names, and servers take free ports.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import requests

from moemesh.defaults import DEFAULT_MODEL
from tests.docs.pages import ROOT
from tests.engine.planning.published_shapes import kimi_k3
from tests.support import ADAPTERS, copy_model, free_port, fresh_environment, wait_until

# Every step is padded to one small size, so that an engine compiles one program and not a dozen.
ONE_SMALL_STEP = """
import moemesh.engine.loop.model_runner, moemesh.engine.planning.sizing
from unittest.mock import patch
make_buckets = moemesh.engine.loop.model_runner.make_buckets
one_bucket = lambda tokens, *rest, **options: make_buckets(tokens, *rest, **options | {"smallest": tokens})
patch("moemesh.engine.loop.model_runner.make_buckets", one_bucket).start()
patch("moemesh.engine.planning.sizing.CPU_STEP_TOKENS", 8).start()
"""
PORTS = {"http": "8000", "grpc": "50051", "gateway": "30000", "gateway_metrics": "29000"}


class Reader(ExitStack):
    """Servers that the examples start run until it is closed."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.ports = {name: free_port() for name in PORTS}
        self.environment = fresh_environment(
            PATH=os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            HF_HUB_CACHE=str(folder / "hub"),
            HF_HUB_OFFLINE="1",
            HF_ENDPOINT=f"http://127.0.0.1:{self.ports['http']}",  # the gateway asks it even when offline
        )
        self._make_files()

    def run_python(self, code):
        return self._run([sys.executable, "-W", "error::UserWarning", "-c", ONE_SMALL_STEP + self._with_ports(code)])

    def run_command(self, command):
        command = self._with_ports(command)
        if "moemesh serve" in command:
            return self._start(f"{command} --port {self.ports['http']} --grpc-port {self.ports['grpc']}", "http")
        if "launch_router" in command:
            return self._start(command, "gateway", "/readiness")
        return self._run(["bash", "-o", "pipefail", "-c", command.replace("curl ", "curl --fail-with-body ")])

    def _with_ports(self, text):
        for name, usual in PORTS.items():
            for before in (":", "port ", "port="):
                text = text.replace(before + usual, f"{before}{self.ports[name]}")
        return text

    def _run(self, arguments):
        result = subprocess.run(arguments, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{arguments[-1]}\n{result.stdout}{result.stderr}"
        return result.stdout

    def _start(self, command, port, route="/health"):
        server = subprocess.Popen(command, shell=True, cwd=self.folder, env=self.environment, start_new_session=True)
        self.callback(_stop, server)

        def is_ready():
            assert server.poll() is None, command
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{self.ports[port]}{route}").ok

        wait_until(is_ready, 300)
        return ""

    def _make_files(self):
        main = "import sys, moemesh.cli; sys.exit(moemesh.cli.main())"
        _write_program(self.folder / "bin/moemesh", f"#!{sys.executable}\n{ONE_SMALL_STEP}\n{main}")
        _write_program(self.folder / "scripts/run", '#!/bin/sh\nexec "$@"')
        (self.folder / "benchmarks").symlink_to(ROOT / "benchmarks")

        granite = copy_model(self._hub_folder(DEFAULT_MODEL), tokenizer="byte_level", max_position_embeddings=1024)
        _keep_from_thinking(granite)
        (self._hub_folder("moonshotai/Kimi-K3") / "config.json").write_text(json.dumps(kimi_k3(layers=4)))
        copy_model(self.folder / "checkpoints/step-200")
        shutil.copytree(ADAPTERS / "all_linear/granitemoe", self.folder / "adapters/sql")

    def _hub_folder(self, name):
        commit = "0" * 40
        repository = self.folder / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        return repository / "snapshots" / commit


def _keep_from_thinking(model):
    """As the real Granite does not. With random weights, reasoning would never end."""
    tokens = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    think = [token["id"] for token in tokens if token["content"] == "<think>"]
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": think}))


def _write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def _stop(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
