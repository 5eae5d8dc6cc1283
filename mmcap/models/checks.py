"""Checking that a module keeps the contract on which training and search rely."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mmcap.data.batches import ARRAYS, FEATURES, Arrays
from mmcap.io.errors import MmcapError
from mmcap.kernels.matmul import matmul_precision
from mmcap.models.base import OBJECT_INPUTS, Captioner, Params, as_arrays, require
from mmcap.models.losses import training_losses

_ROWS, _STEPS = 4, 8  # the part of the batch that is used
_TOLERANCE = 1e-3  # as a share of the largest value
_ITEMS, _TRIALS = 7, 8  # the made-up objects and source tokens, and how often each is replaced
# Each program runs only once or twice on a few rows, so optimising it would take longer.
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def _sample(module: Captioner, batch: Any) -> Arrays:
    """The start of a few real rows, with only the inputs that the commands would give."""
    batch = jax.device_get(as_arrays(batch))
    require(batch, ["tokens", "targets", "weights"])
    if "source" not in module.reads:  # or it must work without either its source or its features
        require(batch, sorted(module.reads - {"language"}))
    rows = np.resize(np.flatnonzero(batch["weights"].any(axis=1)), _ROWS)
    names = module.reads | ({"object_count"} if "objects" in module.reads else set())
    inputs = {name: batch[name][rows] for name in names & batch.keys()}
    return inputs | {name: batch[name][rows, :_STEPS] for name in ("tokens", "targets", "weights")}


def _forced(module: Captioner, params: Params, batch: Any) -> tuple[Array, Any, dict[str, Array]]:
    outputs: Any = module.apply({"params": params}, batch, method="outputs")
    return outputs.logits, outputs.attention, training_losses(module, params, batch).auxiliary


def _stepwise(module: Captioner, params: Params, batch: Any, tokens: Array) -> Array:
    """The logits after two hypotheses' tokens, of shape (rows, 2, steps), as a search gets them.

    The two change places after each step, and every second row lags a step behind.
    """
    tables = module.apply({"params": params}, method="search_tables")
    apply: Any = partial(module.apply, {"params": params, "tables": tables})
    steps, rows = tokens.shape[2], jnp.arange(_ROWS)
    memory, state = apply(*apply(batch, False, method="encode"), steps, method="start_search")
    state = jax.tree.map(lambda x: x[:, None], state)
    first, state = apply(memory, state, tokens[:, :1, 0], jnp.zeros_like(rows), method="step")
    first, state = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=1), (first, state))

    def advance(state: Any, turn: Array) -> tuple[Any, Array]:
        position = jnp.clip(turn - rows % 2, 1, steps - 1)
        order = (rows[:, None], (position[:, None] + jnp.arange(2)[None]) % 2)
        hidden, after = apply(
            memory, state, tokens[rows, :, position][order], position, method="step"
        )
        moves = turn > rows % 2
        state = jax.tree.map(partial(jax.vmap(jnp.where), moves), after, state)
        return jax.tree.map(lambda x: x[:, ::-1], state), hidden[order]

    _, later = jax.lax.scan(advance, state, jnp.arange(1, steps + 1))
    hidden = jnp.concatenate(
        [first[None], jax.vmap(jnp.where, (0, 1, 1), 1)(rows % 2, later[1:], later[:-1])]
    )
    logits = jax.vmap(partial(apply, method="search_logits"), out_axes=2)(hidden)
    return logits[..., : module.vocabulary_size]


def _differ(found: Any, expected: Any) -> bool:
    return not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max()


def _check_steps(module: Captioner, params: Params, batch: Arrays, forced: Callable) -> None:
    other = batch | {name: np.roll(batch[name], 1, axis=0) for name in ("tokens", "weights")}
    other["tokens"][:, 0] = batch["tokens"][:, 0]
    tokens, weights = (np.stack([batch[key], other[key]], axis=1) for key in ("tokens", "weights"))
    expected, real = np.stack([forced(batch)[0], forced(other)[0]], axis=1), weights != 0
    if not np.isfinite(expected).all():
        raise MmcapError("its logits are not finite. Does it handle an image without objects?")
    found = np.asarray(_jit(partial(_stepwise, module))(params, batch, tokens))
    if _differ(found[real], expected[real]):
        raise MmcapError(
            "`step` disagrees with `teacher_force`. It must give the same result for the same "
            "tokens, with the hypotheses of a row kept apart, and each row at its own position."
        )


def _padded(module: Captioner, batch: Arrays) -> Arrays:
    """The batch with one more object, source token, step and row, which are all padding."""
    padded = {}
    for name, x in batch.items():
        if ARRAYS[name][1][1:2] in (["objects"], ["words"], ["steps"]):
            value: Any = module.special.pad if name in ("source", "tokens", "targets") else 0
            if name == "tokens":  # a caption that filled its row has just ended
                value = np.where(batch["weights"][:, -1], module.special.eos, value)
            x = np.insert(x, x.shape[1], value, axis=1)
        padded[name] = np.concatenate([x, 0 * x[:1] if name == "weights" else x[:1]])
    return padded


def _check_padding(module: Captioner, batch: Arrays, forced: Callable) -> None:
    (logits, _, losses), (padded, _, padded_losses) = forced(batch), forced(_padded(module, batch))
    real = batch["weights"] != 0
    changed = [name for name, x in losses.items() if _differ(padded_losses[name][:-1], x)]
    if _differ(padded[:-1, :-1][real], logits[real]):
        changed = ["logits"]
    if changed:
        raise MmcapError(
            f"padding changes its {changed[0]}. Mask the objects by `object_count` and the steps "
            "at `special.eos` and `special.pad`, and let no row depend on another."
        )


def _real_items(module: Captioner, batch: Arrays) -> np.ndarray:
    """For each row and each item of the attention, whether the item is no padding."""
    parts = []
    if batch.keys() & FEATURES:
        width = batch["objects"].shape[1] if "objects" in batch else 0
        count = batch.get("object_count", np.zeros(len(batch["tokens"]), int))
        parts.append(np.arange(width + 1)[None] < count[:, None] + ("image" in batch))
    if "source" in batch:
        parts.append(batch["source"] != module.special.pad)
    return np.concatenate(parts, axis=1)


def _made_up(module: Captioner, batch: Arrays, seed: int) -> Arrays:
    """Trials with random items and no padding."""
    random = np.random.default_rng(seed)
    made = {name: np.resize(x, (_TRIALS, *x.shape[1:])) for name, x in batch.items()}
    for name in made.keys() & OBJECT_INPUTS:
        made[name] = np.resize(batch[name], (_TRIALS, _ITEMS, *batch[name].shape[2:]))
        made["object_count"] = np.full(_TRIALS, _ITEMS)
    for name in sorted(made.keys() & FEATURES):
        made[name] = random.standard_normal(made[name].shape, np.float32)
    if "source" in made:
        words = np.setdiff1d(np.arange(module.vocabulary_size), module.special)
        made["source"] = random.choice(words, (_TRIALS, _ITEMS))
    return made


def _misplaced_item(module: Captioner, params: Params, batch: Arrays) -> str | None:
    """Replace each item in turn, and name one that moves another weight far more than its own."""
    before, others, items = _made_up(module, batch, 0), _made_up(module, batch, 1), {}
    for name in filter(batch.__contains__, ("objects", "image", "source")):
        for place in [slice(None)] if name == "image" else range(_ITEMS):
            changed = before[name].copy()
            changed[:, place] = others[name][:, place]
            items[name if name == "image" else f"{name}[{place}]"] = before | {name: changed}
    trials = jax.tree.map(lambda *parts: np.concatenate(parts), before, *items.values())
    weights = np.asarray(_jit(lambda *given: _forced(module, *given)[1])(params, trials))
    weights = weights[..., _real_items(module, before)[0]]
    scores = np.log(weights + 1e-6).reshape(1 + len(items), -1, len(items))
    moved = scores[1:] - scores[0]
    # The softmax moves all the other weights together, so only a move against them counts.
    moved = np.abs(moved - np.median(moved, axis=2, keepdims=True)).mean(axis=1)
    # An item that gets no weight, such as an image that only starts the decoder, has none to move.
    is_attended = weights.max(axis=(0, 1)) > 1e-6
    misplaced = is_attended & (moved.max(axis=1) > 3 * moved.diagonal() + _TOLERANCE)
    return list(items)[misplaced.argmax()] if misplaced.any() else None


def _check_attention(module: Captioner, params: Params, batch: Arrays, forced: Callable) -> None:
    padded = _padded(module, batch)
    weights = forced(padded)[1]
    if module.attends != (weights is not None):
        raise MmcapError("`attends` must be true exactly if `teacher_force` returns weights.")
    if weights is None:
        return
    real = _real_items(module, padded)
    if weights.shape != (shape := (*padded["tokens"].shape, real.shape[1])):
        fault = f"have the shape {weights.shape}, and not {shape}"
    elif (weights.max(axis=1)[~real] > 1e-6).any():
        fault = "lie on padding"
    elif item := _misplaced_item(module, params, batch):
        fault = f"are in the wrong order, since a change to {item} moves another item's weight"
    else:
        return
    raise MmcapError(
        f"its attention weights {fault}. The items are each row's own objects, its whole image, "
        "padding up to a width of objects + 1, and then the source's tokens."
    )


def _random_params(module: Captioner, batch: Arrays) -> Params:
    """Initial parameters, with noise on those that start as a constant and could hide a fault."""
    random = np.random.default_rng(0)

    def varied(x: np.ndarray) -> np.ndarray:
        return x if x.std() else np.asarray(x + random.normal(0, 0.1, x.shape), x.dtype)

    variables = _jit(module.init)(jax.random.key(0), batch)
    return jax.tree.map(varied, jax.device_get(variables["params"]))


def check(module: Captioner, batch: Any, params: Params = None) -> None:
    """Raise an MmcapError if a module breaks the contract of `Captioner`.

    `step` must agree with `teacher_force`, padding must change no logit and no sown loss, and the
    attention weights must lie on the right items.

    Args:
        module: The model to check.
        batch: A batch with captions, as from `Dataset.batches`. Only a few rows are used.
        params: Its parameters. The default is random ones.

    >>> from mmcap import data, models
    >>> dataset = data.Dataset("data")
    >>> vocabulary = dataset.vocabulary()
    >>> check(models.Mat(len(vocabulary), hidden=8), next(dataset.batches("train", vocabulary)))
    """
    module, batch = module.clone(bfloat16=False), _sample(module, batch)
    params = _random_params(module, batch) if params is None else params
    compiled = _jit(partial(_forced, module))

    def forced(batch: Arrays) -> Any:
        return jax.device_get(compiled(params, batch))

    try:
        with matmul_precision("float32"):
            _check_steps(module, params, batch, forced)
            _check_padding(module, batch, forced)
            _check_attention(module, params, batch, forced)
    except MmcapError as error:
        raise MmcapError(f"{type(module).__name__} fails its check: {error}") from error
