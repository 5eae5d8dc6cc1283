"""Captioning every image of a split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mmcap import devices, hosts
from mmcap.config import Config, DecodeConfig, flatten
from mmcap.config_files import from_keys
from mmcap.console import progress_bar
from mmcap.data.batches import Columns, in_batches
from mmcap.decoding.decoder import decode
from mmcap.errors import MmcapError
from mmcap.models.base import Captioner
from mmcap.runs.run import Trained
from mmcap.text.vocabulary import BOS, EOS

# Enough rows for a CPU's matmuls to run at full speed, and few enough for logits to stay in cache.
_HYPOTHESES_AT_ONCE, _MOST_SLOTS = 240, 96


@dataclass(frozen=True)
class Caption:
    text: str
    ended: bool  # False if the length limit cut it off
    alternatives: list[tuple[str, float]]  # the n best with their scores, if asked for
    attention: Float[np.ndarray, "words items"] | None


def decode_settings(config: Config, **options: float | None) -> DecodeConfig:
    """The config's decoding settings, with the options that are given in their place."""
    given = {f"decode.{name}": value for name, value in options.items() if value is not None}
    return from_keys(flatten(config) | given, "decoding options").decode


@cache
def _tables(model: Captioner) -> Callable[[Any], Any]:
    return jax.jit(model.for_search)


@cache
def _search(
    model: Captioner, settings: DecodeConfig, n_best: int | None, attention: bool
) -> Callable[[Any, Any], Any]:
    slots = None
    if devices.on_cpu():
        slots = min(_MOST_SLOTS, math.ceil(_HYPOTHESES_AT_ONCE / settings.beam))
    return devices.map_rows(partial(decode, model, settings, n_best, attention, slots))


def _caption(trained: Trained, found: dict[str, Any], items: int) -> Caption:
    texts = [trained.run.vocabulary.decode(tokens) for tokens in found["tokens"].tolist()]
    scores = [] if found["scores"] is None else found["scores"].tolist()
    weights = found["attention"]
    return Caption(
        texts[0],
        EOS in found["tokens"][0],
        [(text, score) for text, score in zip(texts, scores, strict=False) if score > -np.inf],
        None if weights is None else weights[0, : len(texts[0].split()), :items],
    )


def caption_all(
    trained: Trained,
    columns: Columns,
    settings: DecodeConfig,
    n_best: int | None = None,
    attention: bool = False,
) -> list[Caption]:
    if n_best is not None and not 1 <= n_best <= settings.beam:
        raise MmcapError(f"--n-best must be from 1 to the beam, {settings.beam}. Raise --beam.")
    model, items = trained.run.model, columns.items
    variables = _tables(model)(trained.params)
    search = _search(model, replace(settings, batch_size=1), n_best, attention)
    size = devices.padded_rows(min(settings.batch_size, len(items)))
    captions = []
    with progress_bar() as bar:
        task = bar.add_task("decoding", total=len(items), rate="")
        for rows in in_batches(np.arange(len(items)), size):
            share = hosts.own_share(rows)
            inputs = columns.gather(np.maximum(share, 0), int(items.max()))
            found = search(variables, inputs | {"tokens": np.full((len(share), 1), BOS, np.int32)})
            for row, image in enumerate(rows[rows >= 0]):
                own = {name: x if x is None else x[row] for name, x in found.items()}
                captions.append(_caption(trained, own, items[image]))
            bar.update(task, completed=len(captions))
    return captions
