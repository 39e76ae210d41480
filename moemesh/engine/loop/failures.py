"""Tells a request's caller that it has failed.

A fault reaches only as far as it must:
- One in a request's own code (its parser, grammar or listener) fails that request: `blame_request`.
- One in a step fails every request, and the engine goes on with a blank cache: `StepLoop`.
- Any other stops the engine: `Worker.stop_with_error`.
"""

import logging
from collections.abc import Callable

from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.errors import MoemeshError, one_line

logger = logging.getLogger(__name__)


def blame_request(scheduler: Scheduler[Request], request: Request, error: BaseException) -> None:
    """Fails a request for whatever its own code raised. A panic in a grammar's Rust code is not an `Exception`."""
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    if not isinstance(error, MoemeshError):
        error = engine_error(f"the request failed with {type(error).__name__}: {one_line(error)}", error)
    fail_request(scheduler, request, error)


def fail_request(scheduler: Scheduler[Request], request: Request, error: MoemeshError) -> None:
    """Removes a request and gives its caller the error, unless it has left the scheduler already."""
    if request in scheduler:
        scheduler.remove(request)
        emit_error(request.emit, error)


def emit_error(emit: Callable[[MoemeshError], None], error: MoemeshError) -> None:
    """Gives a listener an error. If the listener itself raises, that is only logged."""
    try:
        emit(error)
    except Exception:
        logger.exception("A request's caller could not be told that %s", error)


def engine_error(message: str, cause: BaseException | None) -> MoemeshError:
    """Makes an error to be raised on a caller's thread, as `raise ... from cause` would."""
    error = MoemeshError(message)
    error.__cause__ = cause
    return error
