"""Keeps the secrets of URLs, which are passwords and signatures, out of messages and logs."""

import logging
import re

_AFTER_SCHEME = re.compile(r"(:/+)(\S*)")  # a Path keeps only one of the slashes
# A password may hold any character, so it runs to the last @. Digits and a slash after the colon are a port.
_USER = re.compile(r"^(?:[^/:?\[]*:(?!\d+[/?]).*|[^/?]*)@")
_FORMATTER = logging.Formatter()


def without_secrets(text: str) -> str:
    """Each URL in the text loses its user, its password and its query."""

    def public_part(match: re.Match[str]) -> str:
        address = _USER.sub("", match[2])
        path, _, query = address.partition("?")
        is_query = "=" in query or query[:1].isalnum()  # a regular expression has question marks too
        return match[1] + (path if is_query else address)

    return _AFTER_SCHEME.sub(public_part, text)


def redact_logs(*loggers: str) -> None:
    """For the loggers of HTTP clients, which print each URL whole."""
    for name in loggers:
        logging.getLogger(name).addFilter(_redact)


def _redact(record: logging.LogRecord) -> bool:
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    if record.exc_info:
        record.exc_text = without_secrets(_FORMATTER.formatException(record.exc_info))
        record.exc_info = None
    return True
