"""Starts and stops both protocols."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import fields
from typing import Any, Self

from moemesh import checks
from moemesh.engine.engine import Engine
from moemesh.errors import InputError, one_line
from moemesh.serve.http.app import serving_http
from moemesh.serve.rpc.server import serving_grpc
from moemesh.serve.service import Service
from moemesh.serve.settings import Settings


class Server:
    """Serves an engine from a thread of its own, until it is closed. The engine stays usable meanwhile and after.

    The settings are the flags of `moemesh serve`. Once it is made, `url` and `grpc_address` say where it listens.
    """

    def __init__(self, engine: Engine, **settings: Any) -> None:
        checks.known_names("setting", settings, [setting.name for setting in fields(Settings)])
        self._settings = Settings(**settings)
        started = Future[tuple[int, int]]()
        self._stopping: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(engine, started)), name="moemesh-server", daemon=True
        )
        self._thread.start()
        port, grpc_port = started.result()
        self.url = f"{'https' if self._settings.tls_cert else 'http'}://{self._settings.address(port)}"
        self.grpc_address = self._settings.address(grpc_port)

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

    async def _serve(self, engine: Engine, started: Future[tuple[int, int]]) -> None:
        async with AsyncExitStack() as stack:
            try:
                stack.callback((service := Service(engine, self._settings)).close)
                port = await stack.enter_async_context(serving_http(service))
                grpc_port = await stack.enter_async_context(serving_grpc(service))
            except Exception as error:
                await stack.aclose()
                is_port = isinstance(error, OSError | RuntimeError)
                started.set_exception(InputError(f"cannot listen: {one_line(error)}") if is_port else error)
                return
            started.set_result((port, grpc_port))
            await asyncio.wrap_future(self._stopping)
            await service.drain()
