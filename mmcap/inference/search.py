"""Running a model's search on any number of images, in batches that bound its memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from mmcap.config.decoding import resolve_options
from mmcap.data.batches import FILLER, Arrays, SplitInputs, by_length
from mmcap.data.stream import in_threads, prefetched
from mmcap.decoding import Decoded, DecodeOptions, decode
from mmcap.decoding.constraints import with_tables
from mmcap.decoding.decoder import caches_stay
from mmcap.distributed import devices, hosts
from mmcap.io.console import note, progress_bar, warn
from mmcap.io.errors import MmcapError
from mmcap.models.base import Captioner
from mmcap.text.vocabulary import Subwords, Vocabulary

if TYPE_CHECKING:
    from mmcap.inference.model import Model

# Enough rows for a CPU's matmuls to run at full speed, and few enough for logits to stay in cache.
_HYPOTHESES_AT_ONCE = 240
# These bound a batch's memory: its hypotheses, the tokens that they hold, and its source tokens.
_MOST_HYPOTHESES, _MOST_TOKENS, _MOST_SOURCE_TOKENS = 1 << 14, 1 << 22, 1 << 15
_MOST_CACHED = 1 << 28  # numbers in the key-value caches of a batch
_MOST_BATCHES = 4  # that a CPU searches at once
_REFILLS = 5  # at least so many images take turns in each slot that has a cache


@dataclass(frozen=True)
class Attended:
    """Each word's weights on the objects and the whole image, and on the source's words."""

    items: Float[np.ndarray, "words items"]
    source: Float[np.ndarray, "words source_words"]
    source_words: list[str]
    words: list[str]


@dataclass(frozen=True)
class Caption:
    text: str
    ended: bool  # False if the length limit cut it off
    length: int  # in tokens, EOS included
    logprob: float | None  # if its mean was asked for
    alternatives: list[tuple[str, float]]  # the n best with their scores, if asked for
    attention: Attended | None


def _width(options: DecodeOptions) -> int:
    """About the number of hypotheses that the search keeps for each image."""
    banks = 1 if options.require is None else 1 + 2 * len(options.require.replace(",", " ").split())
    return max(options.beam * banks, options.mbr or options.hypotheses)


def _slots(modules: Sequence[Captioner], options: DecodeOptions) -> int:
    """The number of images that a CPU advances at a time."""
    if cached := sum(module.cache_width for module in modules):
        fitting = _MOST_CACHED // (cached * options.max_length)
        return max(1, min(_HYPOTHESES_AT_ONCE // 2, fitting) // _width(options))
    return math.ceil(_HYPOTHESES_AT_ONCE / _width(options))


def options_for(model: "Model", given: Mapping[str, Any]) -> DecodeOptions:
    """The model's decoding options with the given ones, once they are known to suit it."""
    config = model.config
    options = resolve_options(config.decode, given)
    if options.shortlist is None:
        return options
    if isinstance(model.vocabulary, Subwords):
        raise MmcapError(
            f"{model.name} writes subwords, which are not ordered by frequency. Leave out "
            "--shortlist."
        )
    # A packed run does not name the run that it started from, but its metrics have its scores.
    if model.metadata.init or any("start" in line for line in model.history[:1]):
        warn(
            f"{model.name} was fine-tuned, so the shortlist holds the most frequent words of the "
            "run that it started from. The words that it learnt later come last."
        )
    if "source" in model.metadata.widths or config.data.more_targets:
        warn(f"the languages of {model.name} share one vocabulary, and so also the shortlist.")
    return options


@lru_cache(64)
def _compiled(
    modules: tuple[Captioner, ...], vocabulary: Vocabulary | None
) -> Callable[[Any, Any], Any]:
    def run(shared: tuple[Any, DecodeOptions], inputs: Any) -> Decoded:
        params, options = shared
        slots = _slots(modules, options) if devices.on_cpu() else None
        scored = bool(options.n_best or options.mean_logprob)
        return decode(
            modules, params, inputs, options, slots=slots, vocabulary=vocabulary, scored=scored
        )

    return devices.map_rows(run)


def search_batch(
    model: "Model",
    inputs: Sequence[Arrays],
    options: DecodeOptions,
    vocabulary: Vocabulary | None = None,
) -> Any:
    """Search this host's rows, of which each member has a batch. Return all hosts' results."""
    compiled = _compiled(tuple(member.module for member in model.members), vocabulary)
    params = [member.precomputed for member in model.members]
    # The program does not read the batch size, which should not make it compile again.
    options = with_tables(replace(options, batch_size=1), vocabulary)
    return compiled((params, options), list(inputs))


def _by_word(vocabulary: Vocabulary, ids: list[int]) -> Float[np.ndarray, "words tokens"]:
    """Ones where a token, before EOS, is part of a word."""
    words = np.arange(len(vocabulary.decode_words(ids)))
    return (words[:, None] == np.array(vocabulary.word_places(ids))[None]).astype(np.float32)


def _attended(
    vocabulary: Vocabulary, tokens: list[int], weights: np.ndarray, items: int, source: list[int]
) -> Attended:
    """A word's weights are the mean of its tokens', and a source word gets the sum of its own."""
    written, read = _by_word(vocabulary, tokens), _by_word(vocabulary, source)
    weights = written @ weights[: written.shape[1]] / written.sum(axis=1, keepdims=True)
    on_source = weights[:, weights.shape[1] - len(source) :][:, : read.shape[1]] @ read.T
    return Attended(
        weights[:, :items],
        on_source,
        vocabulary.decode_words(source),
        vocabulary.decode_words(tokens),
    )


def _logprob(score: float, length: int, options: DecodeOptions) -> float:
    """A search has divided the score by a power of the length, which is undone here."""
    return score if options.samples else score * length**options.length_penalty


def _captions(
    vocabulary: Vocabulary,
    found: Decoded,
    options: DecodeOptions,
    items: np.ndarray,
    sources: np.ndarray,
) -> Iterator[Caption]:
    """The captions of a batch's first rows, whose images have these numbers of `items`."""
    constrained, special = options.has_wording or options.min_length, vocabulary.special
    rows = zip(found.tokens.tolist(), found.scores.tolist(), items, strict=False)
    for row, (tokens, scores, count) in enumerate(rows):
        best, ended = tokens[0], special.eos in tokens[0]
        if constrained and special.pad in best and not ended:
            raise MmcapError(
                "a caption reached a point where the options allow no token. Lower or leave out "
                "--no-repeat, or ask for less with --prefix, --require, --forbid or --min-length."
            )
        texts = list(map(vocabulary.decode, tokens))
        length = best.index(special.eos) + 1 if ended else len(best)
        attended, logprob, others = None, None, []
        if found.attention is not None:
            weights = np.asarray(found.attention[row])
            attended = _attended(vocabulary, best, weights, count, sources[row].tolist())
        if options.mean_logprob:
            logprob = _logprob(scores[0], length, options)
        if options.n_best:
            others = [(text, x) for text, x in zip(texts, scores, strict=True) if x > -np.inf]
        yield Caption(texts[0], ended, length, logprob, others, attended)


def _completed(caption: Caption, vocabulary: Vocabulary, inputs: SplitInputs, row: int) -> Caption:
    """With any characters that the vocabulary lacks."""
    task, firsts = inputs.task, inputs.sources.firsts if inputs.sources else ()
    given = (task.lang, firsts[row] if firsts else "", task.source or "")
    others = [(vocabulary.completed(text, *given), x) for text, x in caption.alternatives]
    return replace(caption, text=vocabulary.completed(caption.text, *given), alternatives=others)


def note_cut_off(captions: Sequence[Caption], options: DecodeOptions) -> None:
    if cut := sum(not caption.ended for caption in captions):
        note(
            f"{cut:,} of {len(captions):,} captions were cut off at {options.max_length} tokens. "
            "--max-length raises that limit."
        )


def _batch_size(modules: Sequence[Captioner], options: DecodeOptions, images: int) -> int:
    cached = sum(module.cache_width for module in modules)
    tokens = min(_MOST_TOKENS, _MOST_CACHED // max(1, cached))
    if cached and devices.on_cpu():
        rows = slots = _slots(modules, options) * jax.device_count()
        if caches_stay(modules):  # taking turns in the slots would copy any other cache each step
            # Each waiting image holds its source's keys and values, about one cache's size.
            fitting = max(slots, tokens // (2 * options.max_length))
            rows = min(devices.common_rows(slots * _REFILLS), fitting)
        if images > slots:  # each core gets a batch
            share = math.ceil(devices.common_rows(images) / devices.batches_at_once(_MOST_BATCHES))
            rows = min(rows, share)
    else:
        hypotheses = min(_MOST_HYPOTHESES, tokens // options.max_length)
        rows = max(1, hypotheses // _width(options))
    return min(devices.padded_rows(min(rows, options.batch_size)), devices.common_rows(images))


def search_all(
    model: "Model",
    inputs: Sequence[SplitInputs],
    options: DecodeOptions,
    positions: Sequence[int] | None = None,
) -> list[Caption]:
    """Caption every image. Its samples depend on its position, by default that in `inputs`."""
    # A program that reads no vocabulary is shared by all models of the same size.
    reads_text = options.has_wording or (options.samples and isinstance(model.vocabulary, Subwords))
    vocabulary = model.vocabulary if reads_text else None
    lengths = np.max([own.source_lengths for own in inputs], axis=0)
    modules = [member.module for member in model.members]
    size, items = _batch_size(modules, options, len(lengths)), inputs[0].items * inputs[0].task.sees
    budget = _MOST_SOURCE_TOKENS if lengths.any() else np.iinfo(np.int64).max
    index = np.array(range(len(lengths)) if positions is None else positions, np.int32)

    def build(rows: np.ndarray, words: int) -> tuple[np.ndarray, list[Arrays]]:
        # The longest take the first slots, so that all end at about the same time.
        rows = rows[np.argsort(np.where(rows == FILLER, 1, -lengths[rows]), kind="stable")]
        share = hosts.own_share(rows)
        placed = {"index": np.where(share == FILLER, FILLER, index[share])}
        return rows, [own.gather(share, own.common_items, words=words) | placed for own in inputs]

    def written(built: tuple[np.ndarray, list[Arrays]]) -> dict[int, Caption]:
        rows, batches = built
        found = search_batch(model, batches, options, vocabulary)
        sources = np.zeros((len(rows), 0), int)
        if options.attention and "source" in batches[0]:
            sources = hosts.joined(batches[0]["source"])
        real = rows[rows != FILLER]
        own = _captions(model.vocabulary, found, options, items[real], sources)
        return dict(zip(real.tolist(), own, strict=True))

    # The longest come first, so that each later batch fits in the memory that they have freed.
    planned = [*by_length(lengths, size, budget, jax.device_count())][::-1]
    built = starmap(build, planned)
    done: Iterator[dict[int, Caption]] = map(written, prefetched(built))
    if len(planned) > 1 and (threads := devices.batches_at_once(_MOST_BATCHES)) > 1:
        _compiled(tuple(modules), vocabulary)  # or each thread would make a program of its own
        done = in_threads(written, built, threads, ahead=2 * threads)
    captions: dict[int, Caption] = {}
    with progress_bar() as bar:
        task = bar.add_task("decoding", total=len(lengths), rate="")
        for batch in done:
            captions |= batch
            bar.update(task, completed=len(captions))
    return [_completed(captions[n], model.vocabulary, inputs[0], n) for n in range(len(lengths))]


def described(caption: Caption, inputs: SplitInputs, row: int) -> dict[str, Any]:
    """A caption as plain values, with whatever was asked for beside it."""
    result: dict[str, Any] = {"caption": caption.text}
    if caption.logprob is not None:
        result["mean_logprob"] = caption.logprob / caption.length
    if caption.alternatives:
        result["n_best"] = [{"caption": text, "score": x} for text, x in caption.alternatives]
    if (attended := caption.attention) is not None:
        result["words"] = attended.words
    if attended is not None and inputs.task.sees:
        result |= {"attention": attended.items.tolist(), "objects": inputs.describe_objects(row)}
    if attended is not None and "source" in inputs.task.inputs:
        result |= {"source_attention": attended.source.tolist(), "source": attended.source_words}
    return result
