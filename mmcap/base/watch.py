"""Ending all hosts as soon as one fails, each with a line that names it.

A host that waits in a collective cannot be interrupted, and JAX takes over a minute to notice that
another is gone. So each host keeps a TCP connection to the lead, which a thread reads. A failing
host sends its error, the system closes the connection of a killed one, and keep-alive probes find a
machine that has vanished. The lead passes the news on.
"""

import atexit
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import NoReturn

from mmcap.base import urls
from mmcap.base.errors import MmcapError

_CONNECT_SECONDS = 10
_LINE = 8192  # bytes
# A machine that answers no probe for 20 seconds is taken for dead. Its kernel sends the answers,
# so a busy process is never mistaken for one.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}
# After SIGTERM all hosts stop by themselves, and the lead gets this long to say where it saved.
_GRACE_SECONDS = 2


class LeadError(MmcapError):
    """An error of the lead, which every host raises."""


def _name(index: int | str, machine: str) -> str:
    return f"host {index} ({machine})"


@dataclass
class Link:
    """A connection to another host, which carries lines of text."""

    connection: socket.socket
    host: str = ""
    closed: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self._lines = self.connection.makefile("rb")
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            if hasattr(socket, option):
                self.connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, line: str) -> None:
        with suppress(OSError):
            self.connection.sendall(line.encode(errors="replace")[: _LINE - 1] + b"\n")

    def receive(self) -> tuple[str, str]:
        """A line's first word and the rest. Both are empty if the connection is lost."""
        try:
            line = self._lines.readline(_LINE)
        except OSError:
            line = b""
        word, _, rest = line.decode(errors="replace").strip().partition(" ")
        return word, rest


def listen(address: str, count: int) -> socket.socket:
    """Listen on a free port of this address, or of all addresses if it is empty."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", 0), family=socket.AF_INET6, backlog=count, dualstack_ipv6=True
        )
    return socket.create_server((address, 0), backlog=count)


def dial(address: tuple[str, int], token: str, index: int, lead: str) -> Link | None:
    """Connect to the lead, or return None if that is not possible."""
    try:
        link = Link(socket.create_connection(address, _CONNECT_SECONDS), _name(0, lead))
    except OSError:
        return None
    link.send(f"{token} {_name(index, socket.gethostname())}")
    return link


def accept(server: socket.socket, token: str, count: int) -> list[Link]:
    """Take the connections of the hosts, which have all dialled. Any others lack the token."""
    links: list[Link] = []
    while len(links) < count:
        link = Link(server.accept()[0])
        link.connection.settimeout(_CONNECT_SECONDS)
        word, link.host = link.receive()
        if word == token:
            links.append(link)
    return links


class _Watch:
    def __init__(self, index: int, links: list[Link]) -> None:
        self._index, self._links = index, links
        self._ending, self._usual_hook = threading.Lock(), sys.excepthook
        self.exchanges = 0

    def _end(self, message: str) -> NoReturn:
        """Tell the other hosts and exit at once. A usual exit would wait for them in JAX."""
        self._ending.acquire()  # never released, so that only the first cause is reported
        try:
            for link in self._links:
                link.send(f"end {message}")
            print(f"error: {message}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            if self._index == 0:  # JAX aborts noisily on a host that outlives the lead
                deadline = time.monotonic() + _GRACE_SECONDS
                for link in self._links:
                    link.closed.wait(max(0, deadline - time.monotonic()))
        finally:
            os._exit(1)

    def follow(self, link: Link) -> None:
        """Wait for news of a host, on a thread of its own."""
        link.connection.settimeout(None)
        word, rest = link.receive()
        if word == "done":
            while self.exchanges <= int(rest):
                time.sleep(0.2)
            self._end(f"{link.host} has exited, but the other hosts still need it.")
        if word == "end":
            self._end(rest)
        link.closed.set()
        if self._index == 0:
            time.sleep(_GRACE_SECONDS)
        self._end(f"{link.host} was killed or cannot be reached, so all hosts stop.")

    def say_done(self) -> None:
        for link in self._links:
            link.send(f"done {self.exchanges}")

    def fail(self, message: str, error: BaseException) -> NoReturn:
        host = _name(self._index, socket.gethostname())
        if isinstance(error, LeadError) and self._index:
            host = self._links[0].host
        self._end(f"{host} failed: {' '.join(message.split())}")

    def on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        message = urls.named(error)
        if not isinstance(error, MmcapError):
            # A collective fails when another host dies. Then that news is about to arrive.
            time.sleep(2 * _GRACE_SECONDS)
            message = f"{kind.__name__}: {message:.300}"
        with self._ending:
            self._usual_hook(kind, error, traceback)
        self.fail(message, error)


_watch: _Watch | None = None


def start(index: int, links: list[Link]) -> None:
    """Watch the hosts at the other ends of these links for as long as the process lives."""
    global _watch
    _watch = _Watch(index, links)
    sys.excepthook = _watch.on_uncaught
    atexit.register(_watch.say_done)
    for link in links:
        threading.Thread(target=_watch.follow, args=(link,), daemon=True).start()


def count_exchange() -> None:
    """Record that this host begins an exchange, which a host that exited earlier cannot join."""
    if _watch is not None:
        _watch.exchanges += 1


def end_all_hosts(message: str, error: BaseException) -> None:
    """End this host and the others with this error. On a single host, do nothing."""
    if _watch is not None:
        _watch.fail(message, error)
