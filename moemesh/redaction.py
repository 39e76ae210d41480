"""Keeps the secrets of URLs, which are passwords and signatures, out of messages and logs."""

import logging
import re

_AFTER_SCHEME = re.compile(r"(:/+)(\S*)")  # a Path keeps only one of the slashes
# A password may hold any character, so it runs to the last @. Digits and a slash after the colon are a port.
_USER = re.compile(r"^(?:[^/:?\[]*:(?!\d+[/?]).*|[^/?]*)@")
_FORMATTER = logging.Formatter()


def without_secrets(text: str) -> str:
    """Returns the text with the user, the password and the query removed from each URL."""

    def public_part(match: re.Match[str]) -> str:
        separator, address = match.groups()
        address = _USER.sub("", address)
        path, _, query = address.partition("?")
        is_query = "=" in query or query[:1].isalnum()  # a regular expression has question marks too
        return separator + (path if is_query else address)

    return _AFTER_SCHEME.sub(public_part, text)


def redact_logs(*loggers: str) -> None:
    """Removes secrets from all that these loggers write. Those of HTTP clients print each URL whole."""
    for name in loggers:
        logging.getLogger(name).addFilter(_redact)


def _redact(record: logging.LogRecord) -> bool:
    """A logging filter that keeps every record, and rewrites its message and its traceback."""
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    if record.exc_info:
        traceback = _FORMATTER.formatException(record.exc_info)
        record.exc_text = without_secrets(traceback)
        record.exc_info = None
    return True
