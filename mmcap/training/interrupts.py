"""Holding back SIGTERM and Ctrl-C until training has saved its state and released its locks."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mmcap.distributed import hosts


class _Terminated(BaseException):
    pass


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM leave the block as an exception would, and only then end the process.

    Take locks inside this block. On a file system without `flock`, a lock is a file that stays
    behind if the process dies while it holds it.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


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
