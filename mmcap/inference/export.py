"""A run's whole search as a `jax.export` artifact, which needs only JAX and flatbuffers."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mmcap.config import DecodeConfig
from mmcap.decoding.decoder import decode
from mmcap.errors import MmcapError
from mmcap.evaluation.captions import decode_settings
from mmcap.files import PathLike, is_vacant, staged
from mmcap.models.base import Params
from mmcap.runs.run import Run
from mmcap.stored import write_versioned
from mmcap.text.vocabulary import BOS, PAD

VERSION = 1
_PLATFORMS = ("cpu", "cuda", "tpu")


def _arguments(run: Run) -> dict[str, jax.ShapeDtypeStruct]:
    batch, words = jax.export.symbolic_shape("batch, words")
    widths = (run.source.widths if run.source else {}) | run.widths
    shapes: dict[str, tuple[tuple[Any, ...], type]] = {}
    if "image" in widths:
        shapes["image"] = (batch, widths["image"]), jnp.float32
    if "objects" in widths:
        most = max(own.config.data.max_objects for own in (run, run.source) if own)
        shapes["objects"] = (batch, most, widths["objects"]), jnp.float32
        shapes["object_count"] = (batch,), jnp.int32
    if run.source:
        shapes["source"] = (batch, words), jnp.int32
    if not shapes:
        raise MmcapError(f"{run.path} reads no input and has one caption. Use `mmcap generate`.")
    return {name: jax.ShapeDtypeStruct(*shape) for name, shape in shapes.items()}


def _constants(run: Run) -> Params:
    """The best parameters, tied to no device."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(jnp.asarray, jax.device_get(run.best().params))


def _inputs(run: Run, given: dict[str, Array]) -> dict[str, Array]:
    """What the run's model reads, from raw features and source tokens."""
    batch = next(iter(given.values())).shape[0]
    inputs = given | {name: given[name] / run.marker.scale for name in run.widths.keys() & given}
    inputs["tokens"] = jnp.full((batch, 1), BOS)
    if source := run.source:
        read = _inputs(source, given)
        read["tokens"] = jnp.concatenate([read["tokens"], given["source"]], axis=1)
        hidden: Any = source.model.apply({"params": _constants(source)}, read, method="read")
        inputs["source_vector"] = hidden[(given["source"] != PAD).sum(axis=1), jnp.arange(batch)]
    return inputs


def _serialised(run: Run, settings: DecodeConfig) -> bytearray:
    def search(given: dict[str, Array]) -> Any:
        variables = run.model.for_search(_constants(run))
        found: Any = decode(run.model, settings, None, False, None, variables, _inputs(run, given))
        return found["tokens"][:, 0]

    return jax.export.export(jax.jit(search), platforms=_PLATFORMS)(_arguments(run)).serialize()


def export(
    run: PathLike, out: PathLike, *, beam: int | None = None, length_penalty: float | None = None
) -> dict[str, Any]:
    """Write `search.jax`, which maps a batch of any size to token ids, and `export.json`.

    Returns what that JSON file holds: the inputs' shapes, the tokens and the search's settings.
    """
    if not is_vacant(Path(out)):
        raise MmcapError(f"{out} exists. Choose another --out.")
    opened = Run(run)
    settings = decode_settings(opened.config, beam=beam, length_penalty=length_penalty)
    description = {
        "inputs": {
            name: {"shape": list(map(str, array.shape)), "dtype": array.dtype.name}
            for name, array in _arguments(opened).items()
        },
        "beam": settings.beam,
        "length_penalty": settings.length_penalty,
        "language": opened.config.language,
        "tokens": opened.vocabulary.tokens,
    }
    if source := opened.source:
        description["source"] = {
            "language": source.config.language,
            "rare_words": source.config.data.rare_words,
            "tokens": source.vocabulary.tokens,
        }
    with staged(Path(out)) as folder:
        write_versioned(folder / "export.json", "export", VERSION, description)
        (folder / "search.jax").write_bytes(_serialised(opened, settings))
    return description
