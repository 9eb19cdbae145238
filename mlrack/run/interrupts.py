"""Makes a signal end the run, wherever it lands.

Under gevent a handler runs in whichever greenlet is current. In one that stands for a thread, such
as paramiko's, its exception would end only that thread.
"""

import atexit
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

import gevent

_AGAIN_SECONDS = 10.0


def on_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Handle Ctrl-C, SIGTERM and SIGHUP, unless they are ignored. Returns the former handlers."""
    return {
        number: signal.signal(number, handler)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }


def raise_in_main(error: BaseException) -> None:
    if gevent.getcurrent().parent is None:
        raise error
    hub = gevent.get_hub()
    hub.loop.run_callback_threadsafe(hub.parent.throw, error)


def route_ctrl_c() -> None:
    """Python's own Ctrl-C, but always for the main greenlet."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: raise_in_main(KeyboardInterrupt()))


def leave(status: int) -> None:
    """Exit, and again until that takes effect: a finalizer drops what is raised in it."""
    signal.signal(signal.SIGALRM, lambda *_: raise_in_main(SystemExit(status)))
    signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS, _AGAIN_SECONDS)
    # The last one registered runs first, so freeing the lock is not cut short.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
    raise_in_main(SystemExit(status))
