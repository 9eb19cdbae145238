"""Show the progress of a copy: as a bar in a terminal, or as occasional lines in a log."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from mlrack.site import Site

#: A callback that takes the number of bytes processed since its last call.
ProgressCallback = Callable[[int], None]
_LINE_SECONDS, _PAUSE_SECONDS = 10, 0.2


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ProgressReportingReader:
    """A stream that reports what is read from it."""

    def __init__(self, stream: Readable, advance: ProgressCallback) -> None:
        self._stream, self._advance = stream, advance

    def read(self, size: int = -1, /) -> bytes:
        data = self._stream.read(size)
        self._advance(len(data))
        return data


@contextmanager
def show_progress(site: Site, title: str, total: int | None = None) -> Iterator[ProgressCallback]:
    console = Console(stderr=True)
    # In a deploy, pyinfra's own spinner has the terminal's last line.
    drawn = console.is_interactive and os.environ.get("PYINFRA_PROGRESS") == "off"
    bar = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=console, transient=True
    )
    task, done = bar.add_task(title, total=total), 0
    start = paused = said = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, paused, said
        done, now = done + count, time.monotonic()
        if now - paused > _PAUSE_SECONDS:
            paused = now
            bar.update(task, completed=done)
            # Under gevent, the cluster's lock can be renewed only during a pause.
            time.sleep(0.001)
        if not drawn and now - said > _LINE_SECONDS:
            said = now
            site.progress(f"{title}: {decimal(done)}" + (f" of {decimal(total)}" if total else ""))

    with bar if drawn else nullcontext():
        yield advance
    site.progress(f"{title}: {decimal(done)} in {time.monotonic() - start:.0f} s")
