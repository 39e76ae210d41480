"""How other threads reach the engine's thread: they post functions, which it runs between two steps."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from moemesh.engine.loop.failures import engine_error
from moemesh.errors import MoemeshError

type Message = Callable[[], None]

CLOSED = "the engine is closed; load the model again"


class Call[T]:
    """A function for the engine's thread to run, and the result that its caller waits for."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self._function = function

    def run(self) -> None:
        """Runs the function, unless the caller has given up. Another thread may `fail` the call at any moment."""
        if self.future.done():
            return
        with suppress(InvalidStateError, RuntimeError):
            if not self.future.set_running_or_notify_cancel():
                return
            try:
                result = self._function()
            except Exception as error:
                self.future.set_exception(error)
            else:
                self.future.set_result(result)

    def fail(self, error: MoemeshError) -> None:
        """Gives the caller an error, unless it has its result already."""
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Mailbox:
    """Any thread may post to it, until the engine has stopped. Only the engine's thread reads it."""

    def __init__(self) -> None:
        self.failure: str | None = None  # why the engine cannot go on
        self._is_closed = False
        self._messages: SimpleQueue[Message | None] = SimpleQueue()  # None stops the thread
        self._posting = threading.RLock()  # so that nothing that is waited for follows that None
        self._calls: set[Call] = set()  # those that callers wait for

    @property
    def stop_reason(self) -> str | None:
        """Why the engine has stopped, or None while it runs."""
        if self.failure is not None:
            return self.failure
        return CLOSED if self._is_closed else None

    def check_running(self) -> None:
        reason = self.stop_reason
        if reason is not None:
            raise MoemeshError(reason)

    def post(self, message: Message) -> None:
        """Queues a message, or raises if the engine has stopped."""
        with self._posting:
            self.check_running()
            self._messages.put(message)

    def post_unchecked(self, message: Message) -> None:
        """Queues a message that may never be read, such as one that cleans up. It neither raises nor takes a lock."""
        self._messages.put(message)

    @contextmanager
    def awaiting[T](self, function: Callable[[], T]) -> Iterator[Call[T]]:
        """Makes a call for the block to post and wait for. Until the block ends, `fail_calls` reaches it."""
        call = Call(function)
        try:
            self._calls.add(call)
            yield call
        finally:
            self._calls.discard(call)

    def run_messages(self, *, wait: bool) -> bool:
        """Runs the messages that have come, or with `wait` at least one. Returns False once the mailbox is closed.

        Later ones wait for the next turn, or a few busy callers could keep every step from running. No message is
        kept while it waits, since one may refer to the engine, which could then never be collected.
        """
        count = self._messages.qsize()
        if wait:
            count = max(count, 1)
        for _ in range(count):
            message = self._messages.get()
            if message is None:
                return False
            message()
        return True

    def close(self) -> None:
        """Refuses further posts. The engine's thread stops once it has run those that have come."""
        with self._posting:
            self._is_closed = True
            self._messages.put(None)

    def set_failure(self, failure: str) -> None:
        """Refuses further posts, with this message."""
        with self._posting:
            self.failure = failure

    def fail_calls(self, message: str, cause: BaseException | None = None) -> None:
        """Raises an error in every caller that waits for a call."""
        for call in self._calls.copy():
            call.fail(engine_error(message, cause))
