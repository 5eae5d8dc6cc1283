"""A run's whole search as a `jax.export` artifact, which needs only JAX and flatbuffers."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.base.stored import write_versioned
from mmcap.base.writing import NOTHING, is_vacant, staged
from mmcap.config.decoding import takes_decode_options
from mmcap.data.batches import reciprocal
from mmcap.data.task import FEATURES, Task
from mmcap.decoding import DecodeOptions, decode
from mmcap.inference.request import options_for
from mmcap.kernels.precision import matmul_precision
from mmcap.models.base import Params
from mmcap.runs.run import SUBWORDS, Checkpoint, Run, open_run
from mmcap.runs.tasks import resolve_task
from mmcap.text.subwords import Subwords
from mmcap.text.vocabulary import BOS, EOS, PAD

VERSION = 1
_PLATFORMS = ("cpu", "cuda", "tpu")


def _arguments(run: Run, task: Task) -> dict[str, jax.ShapeDtypeStruct]:
    batch, words = jax.export.symbolic_shape("batch, words")
    widths = (run.source.widths if run.source else {}) | {k: run.widths[k] for k in task.inputs}
    shapes: dict[str, tuple[tuple[Any, ...], type]] = {}
    if "image" in widths:
        shapes["image"] = (batch, widths["image"]), jnp.float32
    if "objects" in widths:
        most = max(own.config.data.max_objects for own in (run, run.source) if own)
        shapes["objects"] = (batch, most, widths["objects"]), jnp.float32
        shapes["object_count"] = (batch,), jnp.int32
    if task.source:
        shapes["source"] = (batch, words), jnp.int32
    if not shapes:
        raise MmcapError(f"{run.path} reads no input and has one caption. Use `mmcap generate`.")
    return {name: jax.ShapeDtypeStruct(*shape) for name, shape in shapes.items()}


def _constants(run: Run, checkpoint: Checkpoint = "best") -> Params:
    """The parameters, tied to no device."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(jnp.asarray, jax.device_get(run.load(checkpoint).params))


def _ended(source: Array) -> Array:
    """Rows of tokens and then zeros, with EOS in the place of the first zero."""
    padded = jnp.pad(source, ((0, 0), (0, 1)))
    ends = (source != PAD).sum(axis=1, keepdims=True)
    return jnp.where(jnp.arange(padded.shape[1])[None] == ends, EOS, padded)


def _inputs(run: Run, lang: str, given: dict[str, Array]) -> dict[str, Array]:
    """What the run's model reads, from raw features and source tokens."""
    batch = next(iter(given.values())).shape[0]
    inputs = given | {
        name: given[name] * reciprocal(run.metadata.scale)
        for name in FEATURES & run.widths.keys() & given.keys()
    }
    inputs["language"] = jnp.full((batch,), run.config.targets.index(lang))
    if "source" in run.widths.keys() & given.keys():
        inputs["source"] = _ended(given["source"])
    if source := run.source:
        read = _inputs(source, source.config.language, given)
        read["tokens"] = jnp.concatenate([jnp.full((batch, 1), BOS), given["source"]], axis=1)
        outputs: Any = source.model.apply({"params": _constants(source)}, read, method="outputs")
        last = (given["source"] != PAD).sum(axis=1)
        inputs["source_vector"] = outputs.hidden[jnp.arange(batch), last]
    return inputs


def _serialised(
    run: Run, task: Task, options: DecodeOptions, checkpoint: Checkpoint, scores: bool
) -> bytearray:
    def best(given: dict[str, Array]) -> Any:
        with matmul_precision("float32"):  # of a source model, as in `last_states`
            inputs = _inputs(run, task.lang, given)
        found = decode(
            run.model, _constants(run, checkpoint), inputs, options, vocabulary=run.vocabulary
        )
        if scores:
            return {"tokens": found.tokens[:, 0], "scores": found.scores[:, 0]}
        return found.tokens[:, 0]

    return jax.export.export(jax.jit(best), platforms=_PLATFORMS)(_arguments(run, task)).serialize()


@checked
@takes_decode_options("sampling", "output", "batch")
def export(
    run: PathLike,
    out: PathLike,
    *,
    lang: str | None = None,
    without: str | None = None,
    checkpoint: Checkpoint = "best",
    scores: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write a run's whole search as `search.jax`, which maps a batch of any size to token ids.

    Args:
        run: A run's folder or a shipped model's name.
        out: The folder to write.
        lang: The language to write, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        checkpoint: "best", "last" or an epoch.
        scores: Whether the artifact returns a dict of the "tokens" and their "scores", in place of
            the tokens alone. A score is log-probability / length ** length_penalty.
        options: `beam` and the later arguments, as in `DecodeOptions`. The artifact fixes them.

    Returns:
        The content of `export.json`: the inputs' shapes, the tokens and every decoding option.

    >>> description = export("run", "exported", no_repeat=2)
    >>> list(description["inputs"]), description["options"]["no_repeat"]
    (['image'], 2)
    """
    if not is_vacant(Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    opened = open_run(run)
    task = resolve_task(opened.config, None, lang, without)
    search = options_for(opened, options)
    description = {
        "inputs": {
            name: {"shape": list(map(str, array.shape)), "dtype": array.dtype.name}
            for name, array in _arguments(opened, task).items()
        },
        "beam": search.beam,
        "length_penalty": search.length_penalty,
        "options": asdict(search),
        "without": without,
        "checkpoint": checkpoint if isinstance(checkpoint, str) else int(checkpoint),
        "scores": bool(scores),
        "tokenizer": asdict(opened.vocabulary.tokenizer),
        "language": task.lang,
        "tokens": opened.vocabulary.tokens,
    }
    source = opened.source or opened
    if task.source:
        description["source_tokenizer"] = asdict(source.vocabulary.tokenizer)
        description["source"] = {
            "language": task.source,
            "rare_words": source.config.data.rare_words,
            "tokens": source.vocabulary.tokens,
        }
    with staged(Path(out), replacing=NOTHING) as folder:
        write_versioned(folder / "export.json", "export", VERSION, description)
        (folder / "search.jax").write_bytes(_serialised(opened, task, search, checkpoint, scores))
        for name, own in ((SUBWORDS, opened), (f"source-{SUBWORDS}", opened.source)):
            if own is not None and isinstance(own.vocabulary, Subwords):
                (folder / name).write_bytes(own.vocabulary.model)
    return description
