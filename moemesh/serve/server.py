"""Starts and stops both protocols."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import NamedTuple, Self, Unpack

from moemesh.declarations import shows_keywords
from moemesh.engine.engine import Engine
from moemesh.errors import InputError, one_line
from moemesh.keywords import ServerKeywords
from moemesh.serve.http.app import serving_http
from moemesh.serve.rpc.server import serving_grpc
from moemesh.serve.service import Service
from moemesh.serve.settings import SETTING_DEFAULTS, Settings


class _Ports(NamedTuple):
    http: int
    grpc: int


class Server:
    """Serves an engine from a thread of its own, until it is closed. The engine stays usable meanwhile and after.

    The settings are the flags of `moemesh serve`. Once it is made, `url` and `grpc_address` say where it listens.
    """

    @shows_keywords(SETTING_DEFAULTS)
    def __init__(self, engine: Engine, **settings: Unpack[ServerKeywords]) -> None:
        self._settings = Settings.from_keywords(settings)
        self._stopping: Future[None] = Future()

        started = Future[_Ports]()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(engine, started)), name="moemesh-server", daemon=True
        )
        self._thread.start()
        ports = started.result()

        scheme = "https" if self._settings.tls_cert else "http"
        self.url = f"{scheme}://{self._settings.address(ports.http)}"
        self.grpc_address = self._settings.address(ports.grpc)

    def close(self) -> None:
        """Refuses new requests, lets those in hand finish for up to `drain_seconds`, and stops."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server(url={self.url!r}, grpc_address={self.grpc_address!r})"

    async def _serve(self, engine: Engine, started: Future[_Ports]) -> None:
        """Runs on the server's thread until `close`. `started` gets the ports, or the reason why there are none."""
        async with AsyncExitStack() as stack:
            try:
                service = Service(engine, self._settings)
                stack.callback(service.close)
                port = await stack.enter_async_context(serving_http(service))
                grpc_port = await stack.enter_async_context(serving_grpc(service))
            except Exception as error:
                await stack.aclose()
                if isinstance(error, OSError | RuntimeError):  # gRPC raises the latter for a port that is in use
                    started.set_exception(InputError(f"cannot listen: {one_line(error)}"))
                else:
                    started.set_exception(error)
                return

            started.set_result(_Ports(port, grpc_port))
            await asyncio.wrap_future(self._stopping)
            await service.drain()
