"""What a config key affects. Each key declares this itself, with `key`."""

from dataclasses import field, fields, is_dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")


def key(
    default: Any,
    *,
    in_step: bool = True,
    in_scores: bool = True,
    fixed_on_resume: bool = True,
    **more: Any,
) -> Any:
    """A dataclass field. A key that is declared without this function affects everything.

    Args:
        default: Its value where a config is silent.
        in_step: Whether the compiled training step reads it.
        in_scores: Whether a run's scores depend on it.
        fixed_on_resume: Whether it must stay the same when a run is resumed.
        more: Further metadata of the field.
    """
    effects = {"in_step": in_step, "in_scores": in_scores, "fixed_on_resume": fixed_on_resume}
    return field(default=default, metadata=effects | more)


def option(default: Any, group: str, help: str, *, traced: bool = False, **effects: bool) -> Any:
    """Declare a decoding option. Its group is "search", "sampling", "output" or "batch".

    Giving any option of the sampling group turns sampling on. A `traced` option changes no
    array's shape, so one compiled search serves all its values.
    """
    return key(default, group=group, help=help, traced=traced, **effects)


def flatten(config: Any, effect: str | None = None) -> dict[str, Any]:
    """A config as dotted keys and their values: all of them, or those with an effect of `key`."""
    flat: dict[str, Any] = {}
    for one in fields(config):
        value = getattr(config, one.name)
        if is_dataclass(type(value)):
            flat |= {f"{one.name}.{name}": x for name, x in flatten(value, effect).items()}
        elif one.metadata.get(effect, True):
            flat[one.name] = value
    return flat


def for_step(section: T) -> T:
    """Reset the keys that the step does not read, so that runs which differ in them share it."""
    unread = [one for one in fields(section) if not one.metadata.get("in_step", True)]  # type: ignore[arg-type]
    return replace(section, **{one.name: one.default for one in unread})  # type: ignore[type-var]
