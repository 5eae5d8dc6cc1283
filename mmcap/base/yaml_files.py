"""Parsing YAML within the limits."""

import json
import warnings
from io import StringIO
from pathlib import Path
from typing import Any

from mmcap.base import limits
from mmcap.base.errors import MmcapError
from mmcap.base.files import decode_all, read_bytes, read_utf8

with warnings.catch_warnings():  # importing it would add to the process's warning filters
    from ruamel.yaml import YAML, YAMLError, events


def _check_expansion(text: str, origin: object) -> None:
    """Count values and depth as if each alias were written out, without writing it out."""
    unfinished = (limits.YAML_VALUES, 0)  # an alias inside its own anchor has no end
    anchors: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # an anchor, the values before it, its height
    values = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        size = height = 0
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = unfinished
            open_nodes.append([event.anchor, values, 0])
            size = 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, inner = open_nodes.pop()
            height = inner + 1
            anchors[anchor] = (values - before, height)
        elif isinstance(event, events.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, events.ScalarEvent):
            size, height = anchors[event.anchor] = (1, 0)
        values += size
        open_nodes[-1][2] = max(open_nodes[-1][2], height)
        if values > limits.YAML_VALUES or len(open_nodes) - 1 + height > limits.YAML_DEPTH:
            raise MmcapError(
                f"{origin}, line {event.start_mark.line + 1}: the limit is {limits.YAML_DEPTH} "
                f"levels and {limits.YAML_VALUES:,} values, with aliases expanded."
            )


def parse_yaml(text: str, origin: object) -> Any:
    if len(text) > limits.YAML_FILE:
        raise MmcapError(f"{origin!s:.200} is over the limit of {limits.YAML_FILE:,} characters.")
    try:
        _check_expansion(text, origin)
        return YAML(typ="safe", pure=True).load(text)
    # The library lets the errors of its conversions through.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise MmcapError(
            f"{origin}{line}: not valid YAML: {getattr(error, 'problem', error)}."
        ) from error


def read_yaml(path: Path, *, utf8: bool = False) -> dict[str, Any]:
    """Read a mapping. Pass `utf8` for a file that mmcap wrote, which has no other encoding."""
    most = 4 * limits.YAML_FILE
    if utf8:
        text = read_utf8(path, most)
    else:
        (text,) = decode_all([(path, read_bytes(path, most))], None, "Save it as UTF-8.")
    content = parse_yaml(text, path)
    if not isinstance(content, dict):
        raise MmcapError(f"{path} must hold `key: value` lines.")
    return content


def as_yaml(content: Any) -> str:
    """Tuples become lists."""
    text = StringIO()
    YAML(pure=True).dump(json.loads(json.dumps(content)), text)
    return text.getvalue()
