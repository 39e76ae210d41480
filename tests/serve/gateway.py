"""The real SMG gateway, in front of a server."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import openai
import requests

from tests.support import free_port, fresh_environment, wait_until


@contextmanager
def gateway(server, *flags):
    """Gives an OpenAI client. Unless told otherwise the gateway listens everywhere, and asks the hub for files."""
    port = free_port()
    command = [sys.executable, "-m", "smg.launch_router", "--worker-urls", f"grpc://{server.grpc_address}", *flags]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    environment = fresh_environment(HF_ENDPOINT=server.url, HF_HUB_OFFLINE="1")

    def is_ready():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return (
                requests.get(f"http://127.0.0.1:{port}/readiness").ok
                and requests.get(f"http://127.0.0.1:{port}/v1/tokenizers").json()["tokenizers"]
            )

    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        try:
            wait_until(is_ready, 30)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as api:
                yield api
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-6000:])
