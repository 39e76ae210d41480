"""Progress bars, drawn on terminals and in notebooks and left out of logs."""

import sys
from typing import Any

from tqdm.auto import tqdm


def bar_class(show: bool | None) -> type[tqdm]:
    """`show=None` draws bars only where a person is likely to be watching."""
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())

    class Bar(tqdm):
        def __init__(self, *args: Any, **style: Any) -> None:
            style.pop("name", None)  # the hub client adds this for its own subclass
            super().__init__(*args, **{**style, "disable": not show, "leave": False})

    return Bar
