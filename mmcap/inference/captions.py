"""Captioning every image of a split."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mmcap.base import devices, hosts
from mmcap.base.console import note, progress_bar
from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate
from mmcap.config.keys import Config, DecodeConfig, Sampling, flatten
from mmcap.config.loading import from_keys
from mmcap.data.batches import Batch, Columns, common_width, in_batches
from mmcap.decoding.decoder import Search, decode
from mmcap.models.base import Captioner
from mmcap.runs.run import Trained
from mmcap.text.vocabulary import BOS, EOS, Vocabulary

Options = Mapping[str, float | None]

# Enough rows for a CPU's matmuls to run at full speed, and few enough for logits to stay in cache.
_HYPOTHESES_AT_ONCE, _MOST_SLOTS = 240, 96


class Member(NamedTuple):
    """A model, alone or in an ensemble, with its inputs for a split."""

    trained: Trained
    columns: Columns


@dataclass(frozen=True)
class Attended:
    """Each word's weights on the objects and the whole image, and on the source's words."""

    items: Float[np.ndarray, "words items"]
    source: Float[np.ndarray, "words source_words"]
    source_words: list[str]


@dataclass(frozen=True)
class Caption:
    text: str
    ended: bool  # False if the length limit cut it off
    alternatives: list[tuple[str, float]]  # the n best with their scores, if asked for
    attention: Attended | None


def search_for(config: Config, settings: Options, sampling: Options | None = None) -> Search:
    """The config's search, with the options that are not None. One of `sampling` turns that on."""
    given = {f"decode.{name}": value for name, value in settings.items() if value is not None}
    search = Search(from_keys(flatten(config) | given, "decoding options").decode)
    if not (
        drawn := {name: value for name, value in (sampling or {}).items() if value is not None}
    ):
        return search
    if given.get("decode.beam", 1) != 1:
        raise MmcapError("--temperature, --top-k and --seed are for sampling. Leave out --beam.")
    return replace(search, sampling=validate(Sampling, drawn, "sampling options"))


@cache
def _tables(model: Captioner) -> Callable[[Any], Any]:
    return jax.jit(model.for_search)


@cache
def _compiled(models: tuple[Captioner, ...], search: Search) -> Callable[[Any, Any], Any]:
    slots, hypotheses = None, (search.n_best or 1) if search.sampling else search.settings.beam
    if devices.on_cpu():
        slots = min(_MOST_SLOTS, math.ceil(_HYPOTHESES_AT_ONCE / hypotheses))
    return devices.map_rows(partial(decode, models, search, slots))


def searcher(
    members: Sequence[Trained], search: Search
) -> Callable[[Sequence[Batch], np.ndarray | None], dict[str, Any]]:
    """A function from this host's inputs for each member, and any draws, to all hosts' results."""
    variables = [_tables(member.run.model)(member.params) for member in members]
    # Neither of these reaches the program, so neither should make it compile again.
    sampling = search.sampling and replace(search.sampling, seed=0)
    same = replace(search, settings=replace(search.settings, batch_size=1), sampling=sampling)
    compiled = _compiled(tuple(member.run.model for member in members), same)

    def run(inputs: Sequence[Batch], draws: np.ndarray | None) -> dict[str, Any]:
        return compiled(variables, [batch | {"draws": draws} for batch in inputs])

    return run


def _by_word(vocabulary: Vocabulary, ids: list[int]) -> Float[np.ndarray, "words tokens"]:
    """Ones where a token, before EOS, is part of a word."""
    words = np.arange(len(vocabulary.decode(ids).split()))
    return (words[:, None] == np.array(vocabulary.word_places(ids))[None]).astype(np.float32)


def _attended(
    vocabulary: Vocabulary, tokens: list[int], weights: np.ndarray, items: int, source: list[int]
) -> Attended:
    """A word's weights are the mean of its tokens', and a source word gets the sum of its own."""
    written, read = _by_word(vocabulary, tokens), _by_word(vocabulary, source)
    weights = written @ weights[: written.shape[1]] / written.sum(axis=1, keepdims=True)
    on_source = weights[:, weights.shape[1] - len(source) :][:, : read.shape[1]] @ read.T
    return Attended(weights[:, :items], on_source, vocabulary.decode(source).split())


def _caption(vocabulary: Vocabulary, found: dict[str, Any], items: int) -> Caption:
    tokens, attended = found["tokens"].tolist(), None
    texts = list(map(vocabulary.decode, tokens))
    scores = [] if found["scores"] is None else found["scores"].tolist()
    if found["attention"] is not None:
        source = found["source"].tolist() if "source" in found else []
        attended = _attended(vocabulary, tokens[0], found["attention"][0], items, source)
    others = [(text, score) for text, score in zip(texts, scores, strict=False) if score > -np.inf]
    return Caption(texts[0], EOS in tokens[0], others, attended)


def _draws(search: Search, images: np.ndarray) -> np.ndarray | None:
    """Each image has its own, so its samples do not depend on the batch."""
    if search.sampling is None:
        return None
    shape, seed = (search.n_best or 1, search.settings.max_length, 2), search.sampling.seed
    return np.stack([np.random.default_rng([seed, n]).random(shape, np.float32) for n in images])


def note_cut_off(captions: Sequence[Caption], settings: DecodeConfig) -> None:
    if cut := sum(not caption.ended for caption in captions):
        note(f"{cut:,} of {len(captions):,} captions were cut off at {settings.max_length} tokens")


def caption_all(members: Sequence[Member], search: Search) -> list[Caption]:
    beam, (trained, columns) = search.settings.beam, members[0]
    if search.n_best is not None and (
        search.n_best < 1 or (search.n_best > beam and not search.sampling)
    ):
        raise MmcapError(f"--n-best must be from 1 to the beam, {beam}. Raise --beam.")
    if search.attention and len(members) > 1:
        raise MmcapError("an ensemble has no single attention. Leave out --attention.")
    if search.attention and not trained.run.model.attends:
        raise MmcapError(
            f"{trained.run.path} has no attention. Leave out --attention or --pictures."
        )
    run = searcher([member.trained for member in members], search)
    lengths = np.max([member.columns.source_lengths for member in members], axis=0)
    size = min(devices.padded_rows(search.settings.batch_size), devices.common_rows(len(lengths)))
    items, captions = columns.items * columns.sees, {}
    with progress_bar() as bar:
        task = bar.add_task("decoding", total=len(lengths), rate="")
        for rows in in_batches(np.argsort(lengths, kind="stable"), size):
            real = rows[rows >= 0]
            share, words = np.maximum(hosts.own_share(rows), 0), common_width(lengths[real].max())
            first = {"tokens": np.full((len(share), 1), BOS, np.int32)}
            inputs = [c.gather(share, c.common_items, words=words) | first for _, c in members]
            found = run(inputs, _draws(search, share))
            if search.attention and "source" in inputs[0]:
                found["source"] = hosts.joined(inputs[0]["source"])
            for row, image in enumerate(real):
                own = {name: x if x is None else x[row] for name, x in found.items()}
                captions[image] = _caption(trained.run.vocabulary, own, items[image])
            bar.update(task, completed=len(captions))
    return [captions[image] for image in range(len(lengths))]
