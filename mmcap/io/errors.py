"""The error that a user's mistake raises, and the phrases that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class MmcapError(Exception):
    """Bad input. The message names the cause and the way out."""


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def unknown(what: str, name: str, valid: Iterable[str]) -> MmcapError:
    """Refuse a name, offering the nearest valid one or else all of them."""
    choices = list(valid)
    nearest = get_close_matches(name, choices, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {some(choices, 60)}."
    return MmcapError(f"unknown {what} {name!r}. {advice}")
