"""Holding back SIGTERM and Ctrl-C until training has saved its state."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mmcap.base import hosts


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a test for whether any host got a signal. On leaving, it goes to the usual handler."""
    received: list[int] = []
    usual = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                usual[number] = signal.signal(number, lambda caught, _: received.append(caught))

    def interrupted() -> bool:
        if number := hosts.largest(received[0] if received else 0):
            received.append(number)
        return bool(number)

    try:
        yield interrupted
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
