"""A run's whole search as a `jax.export` artifact, which needs only JAX and flatbuffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mmcap.config.decoding import takes_decode_options
from mmcap.data.batches import ARRAYS, OBJECT_DETAILS, Task
from mmcap.data.scaling import scaled, terms_of
from mmcap.decoding import DecodeOptions, SpecialTokens, decode
from mmcap.inference.inputs import tasks_for
from mmcap.inference.model import Model, load
from mmcap.inference.search import options_for
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import NOTHING, is_vacant, staged, write_versioned
from mmcap.kernels.matmul import matmul_precision
from mmcap.models.base import Params
from mmcap.runs.run import SUBWORDS, Checkpoint
from mmcap.text.vocabulary import Subwords

VERSION = 1
_PLATFORMS = ("cpu", "cuda", "tpu")


def _arguments(model: Model, task: Task) -> dict[str, jax.ShapeDtypeStruct]:
    batch, words = jax.export.symbolic_shape("batch, words")
    widths = {name: model.metadata.widths[name] for name in task.inputs}
    if model.source is not None:
        widths = model.source.metadata.widths | widths
    most = max(own.config.data.max_objects for own in (model, model.source) if own)
    shapes: dict[str, tuple[Any, ...]] = {}
    if "image" in widths:
        shapes["image"] = (batch, widths["image"])
    if "objects" in widths:
        shapes |= {"objects": (batch, most, widths["objects"]), "object_count": (batch,)}
    for name in sorted(OBJECT_DETAILS & widths.keys()):
        shapes[name] = (batch, most, 4) if name == "object_boxes" else (batch, most)
    if task.source:
        shapes["source"] = (batch, words)
    if not shapes:
        raise MmcapError(f"{model.name} reads no input and has one caption. Use `mmcap generate`.")
    return {name: jax.ShapeDtypeStruct(shape, ARRAYS[name][0]) for name, shape in shapes.items()}


def _constants(model: Model) -> Params:
    """The parameters, tied to no device."""
    with jax.ensure_compile_time_eval():
        return model.params


def _ended(source: Array, special: SpecialTokens) -> Array:
    """Rows of tokens and then padding, with EOS in the first place of the padding."""
    padded = jnp.pad(source, ((0, 0), (0, 1)), constant_values=special.pad)
    ends = (source != special.pad).sum(axis=1, keepdims=True)
    return jnp.where(jnp.arange(padded.shape[1])[None] == ends, special.eos, padded)


def _inputs(model: Model, lang: str, given: dict[str, Array]) -> dict[str, Array]:
    """What the model reads, from raw features and source tokens."""
    batch, read = next(iter(given.values())).shape[0], model.module.reads & given.keys()
    inputs = given | {"language": jnp.full((batch,), model.config.targets.index(lang))}
    if "source" in read:
        inputs["source"] = _ended(given["source"], model.vocabulary.special)
    if source := model.source:
        own, special = _inputs(source, source.config.language, given), source.vocabulary.special
        own["tokens"] = jnp.concatenate([jnp.full((batch, 1), special.bos), given["source"]], 1)
        outputs: Any = source.module.apply({"params": _constants(source)}, own, method="outputs")
        last = (given["source"] != special.pad).sum(axis=1)
        inputs["source_vector"] = outputs.hidden[jnp.arange(batch), last]
    return scaled(inputs, terms_of(model.metadata.scalings))


@contextmanager
def _without_file_names() -> Iterator[None]:
    """JAX would record the path of each Python file that an operation comes from."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def _serialised(model: Model, task: Task, options: DecodeOptions, scores: bool) -> bytearray:
    def best(given: dict[str, Array]) -> Any:
        with matmul_precision("float32"):  # of a source model, as in `last_states`
            inputs = _inputs(model, task.lang, given)
        found = decode(
            model.module, _constants(model), inputs, options, vocabulary=model.vocabulary
        )
        if scores:
            return {"tokens": found.tokens[:, 0], "scores": found.scores[:, 0]}
        return found.tokens[:, 0]

    exporter = jax.export.export(jax.jit(best), platforms=_PLATFORMS)
    try:
        with _without_file_names():
            return exporter(_arguments(model, task)).serialize()
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise MmcapError(
            f"{type(model.module).__name__} cannot be exported for a batch of any size. Its code "
            "must not need that size as an integer, so write x.shape[0] and not len(x). "
            f"JAX said: {str(error).splitlines()[0]}"
        ) from error


@checked
@takes_urls(out="write")
@takes_decode_options("sampling", "output", "batch")
def export(
    run: PathLike | Model,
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
        run: A run's folder, a shipped model's name or a `Model`.
        out: The folder or URL to write.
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
    model = load(run, checkpoint=checkpoint)
    task = tasks_for(model, None, lang, without)[0]
    search = options_for(model, options)
    description = {
        "inputs": {
            name: {"shape": list(map(str, array.shape)), "dtype": array.dtype.name}
            for name, array in _arguments(model, task).items()
        },
        "beam": search.beam,
        "length_penalty": search.length_penalty,
        "options": asdict(search),
        "without": without,
        "checkpoint": checkpoint if isinstance(checkpoint, str) else int(checkpoint),
        "scores": bool(scores),
        "tokenizer": asdict(model.vocabulary.tokenizer),
        "language": task.lang,
        "tokens": model.vocabulary.tokens,
        "special": model.vocabulary.special._asdict(),
    }
    source = model.source or model
    if task.source:
        description["source_tokenizer"] = asdict(source.vocabulary.tokenizer)
        description["source"] = {
            "language": task.source,
            "rare_words": source.config.data.rare_words,
            "tokens": source.vocabulary.tokens,
        }
        description["source_special"] = source.vocabulary.special._asdict()
    with staged(Path(out), replacing=NOTHING) as folder:
        write_versioned(folder / "export.json", "export", VERSION, description)
        (folder / "search.jax").write_bytes(_serialised(model, task, search, scores))
        for name, own in ((SUBWORDS, model), (f"source-{SUBWORDS}", model.source)):
            if own is not None and isinstance(own.vocabulary, Subwords):
                file = name if own.base is None else "tokenizer.json"
                (folder / file).write_bytes(own.vocabulary.model)
    return description
