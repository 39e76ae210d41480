"""How a server is set up, and its limits."""

import hmac
import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from moemesh import checks
from moemesh.errors import InputError, brief, one_line

MAX_MESSAGE_BYTES = 32 * 2**20  # a million tokens, as text or as ids, with room to spare
LARGE_MESSAGE_BYTES = 2**16  # a larger one is read off the event loop
MAX_N = 128


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 lets the system choose
    grpc_port: int = 50051
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tls_cert: str | os.PathLike[str] | None = None
    tls_key: str | os.PathLike[str] | None = None
    max_queue: int = 4096  # sequences, running ones included
    drain_seconds: float = 30

    def __post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host:
            raise InputError(f"host must be an address or a name, not {brief(self.host)}")
        if checks.integer("port", self.port, 0, 65535) == checks.integer("grpc_port", self.grpc_port, 0, 65535) != 0:
            raise InputError(f"port and grpc_port are both {self.port}; they must differ")
        checks.integer("max_queue", self.max_queue, 1)
        checks.number("drain_seconds", self.drain_seconds, 0, 86400)
        _check_key("api_key", self.api_key)
        _check_key("admin_key", self.admin_key)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("tls_cert and tls_key go together")
        self.tls_context()

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def tls_context(self) -> ssl.SSLContext | None:
        if not (files := self.tls_files()):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(*files, password="")  # or OpenSSL would ask for one at the terminal
        except OSError as error:
            raise InputError(
                f"{files[0]} and {files[1]} must be a PEM certificate and its unencrypted key: {one_line(error)}"
            ) from None
        return context

    def tls_files(self) -> tuple[Path, Path] | None:
        if self.tls_cert is None or self.tls_key is None:
            return None
        return Path(self.tls_cert).expanduser(), Path(self.tls_key).expanduser()

    def check_ports(self) -> None:
        """For before a model is loaded, which can take long."""
        for port in (self.port, self.grpc_port):
            try:
                family, *_, address = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)[0]
                socket.create_server(address, family=family).close()
            except (OSError, UnicodeError) as error:
                raise InputError(f"cannot listen on {self.address(port)}: {one_line(error)}") from None


def bears_key(authorization: str | None, key: str | None) -> bool:
    scheme, _, given = (authorization or "").partition(" ")
    is_equal = hmac.compare_digest(given.strip().encode(errors="replace"), (key or "").encode())
    return key is not None and scheme.lower() == "bearer" and is_equal


def _check_key(name: str, key: object) -> None:
    # An empty key is most often a variable that was not set, and must not leave the server open.
    if key is not None and not (isinstance(key, str) and key and all("!" <= letter <= "~" for letter in key)):
        raise InputError(f"{name} must be printable ASCII without spaces, and not empty")
