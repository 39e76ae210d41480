"""Opens a socket from each follower to process 0.

Process 0 listens on a free port with a random key, and tells the others both through one of JAX's collectives.
"""

import os
import secrets
import socket
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener

import jax
import numpy as np
from jax.experimental import multihost_utils

from moemesh.engine.hosts.job import coordinator_address, is_loopback
from moemesh.engine.hosts.messages import Hello, decode, encode

KEY_BYTES = 32


def accept_followers() -> dict[int, Connection]:
    """In process 0, waits for every follower. Returns their connections, in the order of their process ids."""
    processes = jax.process_count()
    interface = "127.0.0.1" if is_loopback(coordinator_address()) else "0.0.0.0"
    key = secrets.token_bytes(KEY_BYTES)

    followers: dict[int, Connection] = {}
    with Listener((interface, 0), backlog=processes, authkey=key) as listener:
        _share_invitation(int(listener.address[1]), key)
        while len(followers) < processes - 1:
            with suppress(AuthenticationError, EOFError, OSError):  # a stranger
                connection = listener.accept()
                hello = decode(connection.recv_bytes())
                assert isinstance(hello, Hello)
                _disable_delay(connection)
                followers[hello.process] = connection
    return dict(sorted(followers.items()))


def connect_to_leader() -> Connection:
    """In a follower, connects to process 0."""
    coordinator = coordinator_address()
    host = "127.0.0.1" if is_loopback(coordinator) else coordinator.rpartition(":")[0]
    port, key = _share_invitation(0, bytes(KEY_BYTES))

    connection = Client((host, port), authkey=key)
    hello = Hello(jax.process_index())
    connection.send_bytes(encode(hello))
    _disable_delay(connection)
    return connection


def _share_invitation(port: int, key: bytes) -> tuple[int, bytes]:
    """Every process calls this, and gets the port and the key that process 0 gave."""
    invitation = np.array([port, *key], np.int32)
    shared = multihost_utils.broadcast_one_to_all(invitation).tolist()
    return shared[0], bytes(shared[1:])


def _disable_delay(connection: Connection) -> None:
    """Orders are small, and must not wait for TCP to fill a packet."""
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
