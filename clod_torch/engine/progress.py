"""Progress bars that suit both a terminal and a job's log file."""

import sys
import time
from typing import Any

from tqdm import tqdm

_REDRAW_INTERVAL_SECONDS = 1
_LOG_INTERVAL_SECONDS = 30


class ProgressBar(tqdm):  # type: ignore[misc]  # tqdm has no type hints
    """A tqdm bar that redraws once a second in a terminal or notebook.

    In a file or a pipe it prints a line every 30 seconds, and one when it is closed.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._last_line_time = time.monotonic()
        super().__init__(
            *args,
            mininterval=_REDRAW_INTERVAL_SECONDS,
            miniters=0,
            smoothing=0,
            leave=self._is_interactive,
            **options,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._is_interactive:
            return super().display(msg, pos)
        is_closing = msg is not None
        if is_closing or time.monotonic() - self._last_line_time >= _LOG_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            print(self, file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if self._is_interactive:
            super().clear(nolock)
