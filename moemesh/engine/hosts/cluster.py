"""Messages between the processes of a job. Process 0 is the leader, and the others are its followers.

JAX's collectives carry the model's data. The orders travel over sockets of their own, because a follower may
wait hours for the next, and because a socket that closes shows at once which process has gone.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Self

import jax

from moemesh.engine.hosts.messages import (
    CaughtUp,
    Closed,
    Copied,
    Gathered,
    Hello,
    Lost,
    Message,
    StageReply,
    decode,
    encode,
)
from moemesh.engine.hosts.orders import Order
from moemesh.engine.hosts.sockets import accept_followers, connect_to_leader
from moemesh.errors import MoemeshError, one_line

LEADER = 0
GRACE_SECONDS = 3  # for callers to hear of a lost process before this one ends

logger = logging.getLogger(__name__)


class Cluster:
    """One process's view of the job. The leader's peers are the followers, and a follower's only peer is the leader.

    A lone process has no peers, and sends nothing.
    """

    def __init__(self, process: int = LEADER, peers: dict[int, Connection] | None = None) -> None:
        self.process = process
        self.on_loss: Callable[[str], None] = lambda reason: None  # called on another thread
        self.on_copied: Callable[[], None] = lambda: None  # likewise, in the leader, after each `report_copied`
        self._peers = {} if peers is None else peers
        self._inboxes = {peer: SimpleQueue[Message]() for peer in self._peers}
        self._caught_up = threading.Semaphore(0)  # apart from the inboxes, which another thread may be reading
        self._copied = dict.fromkeys(self._peers, -1)  # the latest ticket that each has reported
        self._sending = threading.Lock()
        self._ending = threading.Lock()
        self._is_closed = False
        for peer in self._peers:
            threading.Thread(target=self._listen, args=(peer,), name="moemesh-cluster", daemon=True).start()

    @classmethod
    def connect(cls) -> Self:
        """Connects the processes of `jax.distributed`, if there are several."""
        if jax.process_count() == 1:
            return cls()
        if jax.process_index() == LEADER:
            return cls(LEADER, accept_followers())
        return cls(jax.process_index(), {LEADER: connect_to_leader()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error in the block ends the whole job. Otherwise the connections stay open, until `close`."""
        if error is not None:
            self.fail(error)

    @property
    def is_leader(self) -> bool:
        return self.process == LEADER

    @property
    def is_alone(self) -> bool:
        return not self._peers

    def send(self, message: Message) -> None:
        """Sends from the leader to every follower, or from a follower to the leader. Any thread may call it."""
        if not self._peers:
            return
        encoded = encode(message)
        with self._sending:
            for connection in self._peers.values():
                with suppress(OSError):  # the thread that listens to this peer reports it
                    connection.send_bytes(encoded)

    def orders(self) -> Iterator[Order]:
        """In a follower, yields the leader's orders until it closes."""
        while True:
            message = self._inboxes[LEADER].get()
            if isinstance(message, Closed):
                return
            assert not isinstance(message, Hello | Gathered | StageReply | CaughtUp | Copied | Lost)
            yield message

    def gather[T](self, value: T) -> list[T]:
        """Every process calls this with a JSON value, and gets the values of all, in the order of the processes."""
        if not self.is_leader:
            self.send(Gathered([value]))
            return self._receive(LEADER, Gathered).values

        values = [value]
        for peer in self._peers:
            values += self._receive(peer, Gathered).values
        self.send(Gathered(values))
        return values

    def wait_for_followers(self) -> None:
        """Every process calls this. It returns in the leader once all have, and in a follower at once."""
        if not self.is_leader:
            self.send(CaughtUp())
            return
        for _ in self._peers:
            self._caught_up.acquire()

    def report_copied(self, ticket: int) -> None:
        """Tells the leader that this process is through with a copy of the host cache. Any thread may call it."""
        if self.is_leader:
            self.on_copied()
        else:
            self.send(Copied(ticket))

    def followers_have_copied(self, ticket: int) -> bool:
        return all(latest >= ticket for latest in self._copied.values())

    def stage_replies(self, ticket: int) -> dict[int, StageReply]:
        """In the leader, waits for each follower's reply. Earlier replies, which nobody waited for, are dropped."""
        replies = {}
        for peer in self._peers:
            reply = self._receive(peer, StageReply)
            while reply.ticket != ticket:
                reply = self._receive(peer, StageReply)
            replies[peer] = reply
        return replies

    def close(self) -> None:
        """Tells the peers that this process is leaving on purpose, so that they do not take it for lost."""
        if not self._is_closed:
            self._is_closed = True
            self.send(Closed())

    def fail(self, error: BaseException) -> None:
        """Ends the job, since the devices of the other processes would wait for this one's for ever."""
        if self._peers:
            reason = f"process {self.process} failed: {one_line(error)}"
            threading.Thread(target=self._end_job, args=(reason,)).start()

    def _receive[M](self, peer: int, expected: type[M]) -> M:
        message = self._inboxes[peer].get()
        if not isinstance(message, expected):
            raise MoemeshError(f"process {peer} sent {type(message).__name__} in place of {expected.__name__}")
        return message

    def _listen(self, peer: int) -> None:
        """Fills a peer's inbox, on a thread of its own, until that peer closes or is lost."""
        while True:
            try:
                message = decode(self._peers[peer].recv_bytes())
            except (EOFError, OSError):
                message = Lost(f"process {peer} has died; see its log")

            if isinstance(message, Lost):
                if not self._is_closed:
                    self._end_job(message.reason)
                return
            if isinstance(message, CaughtUp):
                self._caught_up.release()
                continue
            if isinstance(message, Copied):
                self._copied[peer] = message.ticket
                self.on_copied()
                continue
            self._inboxes[peer].put(message)
            if isinstance(message, Closed):
                return

    def _end_job(self, reason: str) -> None:
        """Exits the process. A collective that lacks a member never returns, so the only way on is a new job."""
        is_first = self._ending.acquire(blocking=False)
        if is_first:
            logger.critical("error: the job is ending, because %s", reason)
            self.send(Lost(reason))
            self.on_loss(reason)
            time.sleep(GRACE_SECONDS)
            os._exit(1)


def check_agreement(cluster: Cluster, settings: dict[str, str]) -> None:
    """Raises unless all processes have the same settings. Otherwise they would run different programs, and hang."""
    first, *others = cluster.gather(settings)
    for process, theirs in enumerate(others, start=1):
        differing = [name for name in first if first[name] != theirs.get(name)]
        if differing:
            raise MoemeshError(f"processes 0 and {process} differ in {', '.join(differing)}; start all of them alike")
