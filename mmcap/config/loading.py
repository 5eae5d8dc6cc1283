"""Finding, reading and validating YAML configs and their KEY=VALUE overrides."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

from mmcap.base.errors import MmcapError, unknown
from mmcap.base.files import PathLike, shipped_folder
from mmcap.base.schema import InvalidKeyError, validate
from mmcap.base.yaml_files import as_yaml, parse_yaml, read_yaml
from mmcap.config.effects import flatten
from mmcap.config.keys import Config
from mmcap.config.models import config_class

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


def load_config(name: PathLike, overrides: Overrides = ()) -> Config:
    """Read a config over its `base`, if it names one, and apply the overrides."""
    layers = [*_read_layers(locate(name)), ("the overrides", parse_overrides(overrides))]
    origins = {key: origin for origin, keys in layers for key in keys}
    try:
        return from_keys({key: x for _, keys in layers for key, x in keys.items()}, name)
    except InvalidKeyError as error:
        key = ".".join(error.key.split(".")[:2])  # without a place within a list
        raise InvalidKeyError(origins.get(key, name), key, error.fault) from error


def to_yaml(config: Config) -> str:
    return as_yaml(asdict(config))
