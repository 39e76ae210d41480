"""The errors that a user can cause. Each message names the value at fault and what would work."""

import reprlib


class MoemeshError(Exception):
    """The base of every error that moemesh raises on purpose."""


class InputError(MoemeshError, ValueError):
    """A prompt, option or argument that cannot be used."""


class LimitError(InputError):
    """A request that is larger than a stated limit."""


class CheckpointError(MoemeshError, ValueError):
    """A model's files are missing, damaged or of a kind that moemesh does not run."""


class CapacityError(MoemeshError):
    """The model and its cache do not fit the devices' memory."""


def brief(value: object) -> str:
    """`repr`, cut to a length that suits a one-line message."""
    try:
        return reprlib.Repr(maxstring=80, maxother=80, maxlevel=3).repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits
        return "a huge number"


def one_line(error: BaseException | str) -> str:
    """Another library's error, as the end of one of our messages."""
    return " ".join(str(error).split())[:300] or type(error).__name__
