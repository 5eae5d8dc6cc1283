"""Starting a new run from the weights of another."""

from collections.abc import Sequence

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mmcap.base.console import note, warn
from mmcap.base.errors import MmcapError, some
from mmcap.models.base import BY_LANGUAGE, BY_TOKEN, Params
from mmcap.runs.history import Progress
from mmcap.runs.run import Run, Trained
from mmcap.training.step import initial_state


def _by_name(
    fresh: np.ndarray, names: Sequence[str], old: np.ndarray, old_names: Sequence[str]
) -> np.ndarray:
    """The fresh rows, with the old one in place of each whose name is known."""
    place = {name: row for row, name in enumerate(old_names)}
    return np.stack([old[place[k]] if k in place else x for k, x in zip(names, fresh, strict=True)])


def _inherited(run: Run, fresh: Params, start: Trained) -> Params:
    parent = start.run
    ours, theirs = (flatten_dict(jax.device_get(p), sep="/") for p in (fresh, start.params))
    rows = dict.fromkeys(BY_TOKEN, (run.vocabulary.tokens, parent.vocabulary.tokens))
    rows[BY_LANGUAGE] = (run.config.targets, parent.config.targets)
    if not run.config.model.tied and parent.config.model.tied:
        theirs["output_kernel"] = theirs["embedding"]
    for name in sorted(ours.keys() & theirs.keys()):
        new, old, skip = ours[name], theirs[name], int(name in rows)
        if new.shape[skip:] != old.shape[skip:]:
            raise MmcapError(
                f"cannot start from {parent.path}: its {name} has the shape {old.shape}, and this "
                f"model's {new.shape}. Use its model.* keys, and features of the same width."
            )
        ours[name] = _by_name(new, rows[name][0], old, rows[name][1]) if skip else old
    words = len(set(run.vocabulary.tokens) - set(parent.vocabulary.tokens))
    layers = sorted({name.partition("/")[0] for name in ours.keys() - theirs.keys()})
    note(f"starting from {parent.path}, with {words:,} new tokens")
    if layers:
        note(f"these layers start afresh: {some(layers, 20)}")
    return unflatten_dict(ours, sep="/")


def start_from(run: Run, start: Trained) -> None:
    """Save another run's weights as this run's step 0, after which it needs the other no more."""
    parent = start.run
    if run.config.model.kind != parent.config.model.kind:
        raise MmcapError(
            f"cannot start from {parent.path}, whose model.kind is {parent.config.model.kind}. "
            f"Train a config of that kind, such as {parent.path / 'config.yaml'}."
        )
    state = initial_state(run)
    params = _inherited(run, state.params, start)
    if lost := [lang for lang in parent.config.targets if lang not in run.config.targets]:
        warn(
            f"{parent.path} writes {some(lost)}, and this run will not. To keep a language, add a "
            "data set with captions in it, and list it in data.more_targets."
        )
    state = state._replace(params=params, average=None if state.average is None else params)
    run.checkpoints.save(0, *state.stored, Progress([]))
