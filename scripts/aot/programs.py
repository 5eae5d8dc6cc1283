"""The library's programs, with the shapes of their arguments on all devices of this process."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np

from aot.cases import MODELS, PRETRAINED, Case
from mmcap.config.decoding import resolve_options
from mmcap.config.keys import Config
from mmcap.config.loading import load_config
from mmcap.data.batches import ARRAYS, FEATURES
from mmcap.data.feed import Layout
from mmcap.decoding import decode, precompute
from mmcap.distributed import devices
from mmcap.inference.pretrained import published_base
from mmcap.models.base import Captioner, build_model, initial_params
from mmcap.text.vocabulary import SPECIALS, Vocabulary
from mmcap.training.dispatch import RESIDENT_STEPS, Schedule, make_steps
from mmcap.training.step import TrainState, make_optimizer
from mmcap.vision import extractor
from mmcap.vision.published import Published

_STEPS, _OBJECTS, _PHOTOGRAPHS, _TABLE_ROWS = 14, 7, 64, 10_000
_SEEDS = 3
_SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {"beam": 1},
    "beam": {},
    "sample": {"top_k": 40, "top_p": 0.9, "no_repeat": 3},
    "required": {"beam": 3, "require": "w5", "forbid": "w6 w7", "min_length": 3},
    "diverse": {"beam": 4, "groups": 2},
}


class Program(NamedTuple):
    function: Callable[..., Any]  # takes the shared arguments, and then the batch
    shared: tuple[Any, ...]
    batch: Any
    donates: bool = False  # its first argument


def _on_each_device(function: Callable[[Any, Any], Any], shared: Any, batch: Any) -> Program:
    """As `devices.map_rows` runs it, which cannot be traced since it fetches its results."""
    count = jax.device_count()
    shares = jax.tree.map(lambda x: x.update(shape=(count, len(x) // count, *x.shape[1:])), batch)
    return Program(jax.pmap(function, devices.AXIS, in_axes=(None, 0)), (shared,), shares)


def _model(name: str, overrides: list[str]) -> tuple[Config, Captioner, Any]:
    config, (words, width) = load_config(name, overrides), MODELS[name]
    if name in PRETRAINED:
        model = published_base(PRETRAINED[name]).module(config)
    else:
        model = build_model(config, words)
    widths = dict.fromkeys(model.reads, width)
    params = jax.eval_shape(partial(initial_params, model, widths), jax.random.key(0))
    if name == "vlm/lora":  # its layers are published in bfloat16, and are kept `compact`
        layers = params["base"]["layers"]
        params["base"]["layers"] = jax.tree.map(lambda x: x.update(dtype=np.uint16), layers)
    return config, model, params


def _batch(name: str, keys: set[str], rows: int) -> dict[str, jax.ShapeDtypeStruct]:
    sizes = {"batch": devices.padded_rows(rows), "width": MODELS[name][1], "objects": _OBJECTS}
    if "objects" in keys:
        keys = keys | {"object_count"}
    return {
        key: jax.ShapeDtypeStruct([sizes.get(axis, _STEPS) for axis in axes], dtype)
        for key, (dtype, axes) in ARRAYS.items()
        if key in keys
    }


def _chunk(batch: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """The batches of one dispatch, in which features are the numbers of a table's rows."""
    chunk = {}
    for name, array in batch.items():
        shape, dtype = array.shape, array.dtype
        if name in FEATURES:
            shape, dtype = shape[:-1], np.int32
        chunk[name] = jax.ShapeDtypeStruct((shape[0], RESIDENT_STEPS, *shape[1:]), dtype)
    return chunk


def _for_each_seed(tree: Any, axis: int) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape[:axis], _SEEDS, *x.shape[axis:]), x.dtype), tree
    )


def _training(case: Case) -> Program:
    """The loop over the steps of one dispatch, with the features on the device."""
    config, model, params = _model(case.model, [f"train.precision={case.precision}"])
    train, base = config.train, {"base": params.pop("base")} if "base" in params else None
    optimizer = jax.eval_shape(make_optimizer(train).init, params)
    average = None if train.average is None else params
    state = TrainState(params, optimizer, np.int32(0), np.float32(0), average)
    keys = {*model.reads, "tokens", "targets", "weights"}
    batch = _batch(case.model, keys, case.batch or train.batch_size)
    width = MODELS[case.model][1]
    table = jax.ShapeDtypeStruct((_TABLE_ROWS, width), np.float16)
    schedule = Schedule(
        steps=np.int32(RESIDENT_STEPS),
        layouts=np.zeros(RESIDENT_STEPS, np.int32),
        seed=np.uint32(0),
        learning_rates=np.zeros(RESIDENT_STEPS, np.float32),
        scaling=dict.fromkeys(
            FEATURES & batch.keys(), (np.zeros(width, np.float32), np.float32(1))
        ),
        tables=dict.fromkeys(FEATURES & batch.keys(), table),
        base=base,
    )
    names = tuple(sorted(batch))
    layouts = tuple(Layout(names, _OBJECTS + 1, _STEPS - 2 * n) for n in range(case.shapes))
    chunk = _chunk(batch)
    if case.program == "seeds":
        state, chunk = _for_each_seed(state, 0), _for_each_seed(chunk, 1)
        own = {name: getattr(schedule, name) for name in ("seed", "learning_rates", "scaling")}
        schedule = schedule._replace(**_for_each_seed(own, 0))
    steps = make_steps(model, train, case.program == "seeds", layouts)
    return Program(steps, (state, schedule), chunk, donates=True)


def _search(case: Case) -> Program:
    config, model, params = _model(case.model, [])
    given = {"beam": max(config.decode.beam, 5)} if case.program == "beam" else {}
    given |= _SEARCHES[case.program] | {"precision": case.precision}
    options = resolve_options(config.decode, given)
    words = [f"w{number}" for number in range(len(SPECIALS), model.vocabulary_size)]
    vocabulary = getattr(model, "vocabulary", None) or Vocabulary(words, drop_unknown=False)
    return _on_each_device(
        lambda shared, batch: decode(model, shared[0], batch, shared[1], vocabulary=vocabulary),
        (jax.eval_shape(partial(precompute, model), params), options),
        _batch(case.model, {*model.reads, "index"}, options.batch_size),
    )


@cache
def _network(kind: str) -> tuple[Any, Any, int]:
    """The module, the shapes of the published weights, and the side of a picture."""
    from aot.weights import write_random  # only the extractors need PyTorch

    role, side = ("detector", 320) if kind == "detr" else ("backbone", 224)
    with TemporaryDirectory() as folder:
        write_random(kind, Path(folder))
        module, params = extractor.KINDS[role][kind].build(Published(folder, role), side)
    return module, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), params), side


def _extraction(case: Case) -> Program:
    module, params, side = _network(case.model)
    pictures = jax.ShapeDtypeStruct((_PHOTOGRAPHS * case.devices, side, side, 3), np.uint8)
    return _on_each_device(partial(extractor.apply, module), params, pictures)


def program_of(case: Case) -> Program:
    others = {"train": _training, "seeds": _training, "extract": _extraction}
    return others.get(case.program, _search)(case)
