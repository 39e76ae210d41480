"""The errors that only a server has, and how each protocol reports every error."""

import logging
from typing import NamedTuple

from moemesh.errors import CapacityError, CheckpointError, InputError, LimitError, MoemeshError

logger = logging.getLogger(__name__)


class NotFound(InputError):
    pass


class Unauthenticated(MoemeshError):
    pass


class Forbidden(MoemeshError):
    pass


class QueueFull(MoemeshError):
    pass


class Unavailable(MoemeshError):
    pass


class Status(NamedTuple):
    http: int
    grpc: str
    openai: str  # the error's type


_INVALID = "invalid_request_error"
_STATUSES = {
    NotFound: Status(404, "NOT_FOUND", _INVALID),
    LimitError: Status(413, "RESOURCE_EXHAUSTED", _INVALID),
    CapacityError: Status(413, "RESOURCE_EXHAUSTED", _INVALID),
    InputError: Status(400, "INVALID_ARGUMENT", _INVALID),
    CheckpointError: Status(400, "INVALID_ARGUMENT", _INVALID),
    Unauthenticated: Status(401, "UNAUTHENTICATED", "authentication_error"),
    Forbidden: Status(403, "PERMISSION_DENIED", "permission_error"),
    QueueFull: Status(429, "RESOURCE_EXHAUSTED", "rate_limit_error"),
    Unavailable: Status(503, "UNAVAILABLE", "server_error"),
    Exception: Status(500, "INTERNAL", "server_error"),
}


def describe(error: Exception) -> tuple[Status, str]:
    """An error that we did not raise on purpose goes to the log, and not to the client."""
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    if isinstance(error, MoemeshError):
        if status.http == 500 and error.__cause__ is not None:
            logger.error("A request failed: %s", error, exc_info=error.__cause__)
        return status, str(error).encode(errors="backslashreplace").decode()[:1000]
    logger.error("A request failed unexpectedly.", exc_info=error)
    return status, "an internal error; see the server's log"
