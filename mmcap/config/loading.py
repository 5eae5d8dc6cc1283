"""Finding, reading and validating YAML configs and their KEY=VALUE overrides."""

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

from mmcap.config.keys import Config, config_class, flatten
from mmcap.io import limits
from mmcap.io.errors import MmcapError, unknown
from mmcap.io.files import PathLike, decode, read_bytes, read_utf8, shipped_folder
from mmcap.io.validation import InvalidKeyError, validate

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
        text = decode(read_bytes(path, most), path, advice="Save it as UTF-8.")
    content = parse_yaml(text, path)
    if not isinstance(content, dict):
        raise MmcapError(f"{path} must hold `key: value` lines.")
    return content


def as_yaml(content: Any) -> str:
    """Tuples become lists."""
    text = StringIO()
    YAML(pure=True).dump(json.loads(json.dumps(content)), text)
    return text.getvalue()


Overrides = Mapping[str, Any] | Iterable[str]

SHIPPED = shipped_folder("configs")


def shipped_names() -> list[str]:
    files = sorted(SHIPPED.rglob("*.yaml"))
    return [path.relative_to(SHIPPED).with_suffix("").as_posix() for path in files]


def locate(name: PathLike, beside: Path = Path()) -> Path:
    """Resolve a YAML path, relative to the folder `beside`, or a shipped name."""
    for path in (beside / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    raise unknown("config (no such file or shipped name)", str(name), shipped_names())


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `model: {hidden: 8}` into `model.hidden: 8`."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        elif value is not None or key not in ("data", "model", "train", "decode"):
            flat[str(key)] = value
    return flat


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dotted(overrides)
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise MmcapError(
                f"{override!r} is no override. Write KEY=VALUE, as in model.hidden=512."
            )
        parsed[key.strip()] = parse_yaml(value, override)
    return parsed


def from_keys(keys: Mapping[str, Any], origin: object) -> Config:
    """Build a config from dotted keys."""
    kind = str(keys.get("model.kind", Config().model.kind)).lower()
    model = config_class(kind, origin)
    valid, types = flatten(Config(model=model())), get_type_hints(model)
    tree: dict[str, Any] = {"model": {}}
    for key, value in keys.items():
        if key not in valid:
            raise InvalidKeyError(origin, key, str(unknown("key", key, valid)))
        section, _, name = key.rpartition(".")
        # Text in a section is a keyword or a language code. Only a plugin's key can be free text.
        is_keyword = section != "model" or get_origin(types[name]) is Literal
        if not section:
            tree[name] = value
        elif type(value) is str and is_keyword:
            tree.setdefault(section, {})[name] = value.lower()
        else:
            tree.setdefault(section, {})[name] = value
    tree["model"] = validate(model, tree["model"] | {"kind": kind}, origin, "model")
    return validate(Config, tree, origin)


def _read_layers(path: Path, heirs: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """The keys of a config and of each `base` below it, the deepest base first."""
    if path.resolve() in heirs:
        raise MmcapError(f"{path} is its own base. Remove one `base:` line.")
    keys = dotted(read_yaml(path))
    source = keys.get("source_model")
    if isinstance(source, str) and (path.parent / source).is_file():
        keys["source_model"] = str((path.parent / source).resolve())
    if (base := keys.pop("base", None)) is None:
        return [(path, keys)]
    return [*_read_layers(locate(str(base), path.parent), (*heirs, path.resolve())), (path, keys)]


def load_config(name: PathLike, overrides: Overrides = (), kept: Overrides = ()) -> Config:
    """Read a config over its `base`, if it names one, and apply the overrides.

    The `kept` keys take the place of those of shipped configs, but not of the user's own.
    """
    files = _read_layers(locate(name))
    shipped = sum(path.resolve().is_relative_to(SHIPPED.resolve()) for path, _ in files)
    layers = [
        *files[:shipped],
        ("the run that it starts from", parse_overrides(kept)),
        *files[shipped:],
        ("the overrides", parse_overrides(overrides)),
    ]
    origins = {key: origin for origin, keys in layers for key in keys}
    try:
        return from_keys({key: x for _, keys in layers for key, x in keys.items()}, name)
    except InvalidKeyError as error:
        key = ".".join(error.key.split(".")[:2])  # without a place within a list
        raise InvalidKeyError(origins.get(key, name), key, error.fault) from error


def to_yaml(config: Config) -> str:
    return as_yaml(asdict(config))
