"""What a config key affects. Each key declares this itself, with `key`."""

from dataclasses import field
from typing import Any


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
