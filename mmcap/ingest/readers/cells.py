"""The captions in one cell of a table: a text, a list, or a list that was saved as text."""

import ast
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from mmcap.base.errors import MmcapError

_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
_STRING = rf"""u?(?:'(?:[^'\\\n]|{_ESCAPE})*+'|"(?:[^"\\\n]|{_ESCAPE})*+")"""
# Python separates the strings by commas, and NumPy by spaces.
_STRINGS = rf"\s*(?:{_STRING}(?:\s*,\s*|\s+))*(?:{_STRING}\s*)?"
_LIST = re.compile(rf"\[{_STRINGS}\]|\((?=\s*{_STRING}\s*,){_STRINGS}\)")
_BROKEN_LIST = re.compile(r"""\[\s*(?:\{\s*|\[\s*)?['"](?:.*\]$|.*['"]\s*,\s*['"])""", re.DOTALL)
_TEXT_KEYS = ("caption", "raw", "text")


def _parse_list(text: str, where: str) -> Any:
    """The list that the text spells in JSON, Python or NumPy, or else the text itself."""
    stripped = text.strip()
    if not stripped.startswith(("[", "(")):
        return text
    with suppress(ValueError):
        items = from_json(stripped)
        if not items or any(isinstance(item, str | dict) for item in items):
            return items
    if _LIST.fullmatch(stripped):
        with suppress(ValueError, SyntaxError):
            items = [ast.literal_eval(item) for item in re.findall(_STRING, stripped)]
            "".join(items).encode()  # this refuses escapes of lone surrogates
            return items
    if _BROKEN_LIST.match(stripped):
        raise MmcapError(
            f"{where}: {text[:60]!r} looks like a list of captions, but is not a valid list of "
            "strings. Correct it, or give each caption a row of its own."
        )
    return text


def captions_in(cell: Any, where: str) -> list[str]:
    """The captions of a cell. An object such as `{"raw": "A dog."}` counts as its text."""
    if isinstance(cell, str):
        cell = _parse_list(cell, where)
    captions = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict) and (keys := [key for key in _TEXT_KEYS if key in item]):
            captions += captions_in(item[keys[0]], where)
        elif isinstance(item, str):
            captions.append(item)
        elif item is not None:
            raise MmcapError(f"{where}: {item!r:.60} is no text. Put it in quotation marks.")
    return captions
