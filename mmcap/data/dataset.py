"""A prepared data set, as users' own training scripts see it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from mmcap.config.keys import Config, DataConfig, Normalize, TrainConfig
from mmcap.data.batches import (
    FEATURES,
    FILLER,
    OBJECT_DETAILS,
    Batch,
    Examples,
    SourceSentences,
    SplitInputs,
    Task,
    common_width,
    in_batches,
)
from mmcap.data.captions import References, choose_language, language_code, split_name
from mmcap.data.feed import Feed
from mmcap.data.scaling import Scaling, fit_scaling
from mmcap.data.store import Split, Store
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls, validate, validate_field
from mmcap.text.tokenizer import Tokenizer, check_script, shared_tokenizer
from mmcap.text.vocabulary import SpecialTokens, Subwords, Vocabulary


def tokenizer_of(config: DataConfig, reads_source: bool) -> Tokenizer:
    """The tokeniser that `data.tokenizer` names, or else the one that suits all the languages."""
    sources = [config.source] if config.source and reads_source else []
    return shared_tokenizer(config.tokenizer, [str(config.target), *config.more_targets], sources)


def learn_vocabulary(
    config: DataConfig,
    tokenizer: Tokenizer,
    sentences: Mapping[str, Sequence[str]],
    known: Vocabulary | None = None,
) -> Vocabulary:
    """Learn from sentences by language. The tokens of a `known` vocabulary keep their ids."""
    for lang, own in sentences.items():
        check_script(own, lang, tokenizer, "the training text", chosen=config.tokenizer is not None)
    texts = [text for own in sentences.values() for text in own]
    if config.subwords:
        return Subwords.learn(texts, config.subwords, config.lowercase, tokenizer.lang)
    drop = config.rare_words == "drop"
    words, special = (known.words, known.special) if known else ((), SpecialTokens())
    vocabulary = Vocabulary.build(texts, config.min_count, drop, words, tokenizer, special=special)
    if not vocabulary.words:
        raise MmcapError(f"no training word occurs {config.min_count} times. Lower data.min_count.")
    return vocabulary


def _check_coverage(vocabulary: Vocabulary, split: Split, lang: str) -> None:
    """Refuse a vocabulary that is evidently of another language."""
    sample = [texts[0] for texts in split.captions(lang)[:200]]
    words = [word for text in sample for word in vocabulary.tokenizer.tokenize(text)]
    if words and (share := np.mean([word not in vocabulary for word in words])) > 0.8:
        raise MmcapError(
            f"the vocabulary lacks {share:.0%} of the words of the {lang} captions. Open the data "
            "set with the vocabulary's `lang`, or lower `min_count`."
        )


class Dataset:
    """A data set that `mmcap prepare` wrote, read for one target language.

    `batches`, `inputs` and `references` all leave out the images that have no caption in `lang`
    or in `source`, so their rows stay aligned.

    Args:
        path: The data set's folder.
        lang: The language of the captions. The default is the only one, or else English.
        source: The language of the source sentences, if the model is to read them.
        objects: Whether batches hold the objects, if the data set has any.
        max_objects: The number of best objects to keep for each image.
        object_threshold: The score that an object must exceed.
        object_order: "score", "area", "position", "random" or "file". The default is "score", or
            "file" for objects without scores.
        max_words: `batches` cuts captions after this many tokens.
        pairing: How `batches` picks among several source sentences: "random" or "aligned".
        normalize: Whether to centre and scale the features. "rms" only scales them.

    >>> dataset = Dataset("data")
    >>> vocabulary = dataset.vocabulary(min_count=1)
    >>> batch = next(dataset.batches("train", vocabulary, batch_size=8))
    >>> batch["image"].shape, batch["objects"].shape[::2], batch["targets"].shape[0]
    ((8, 32), (8, 32), 8)
    """

    @checked
    @takes_urls(path="read")
    def __init__(
        self,
        path: PathLike,
        *,
        lang: str | None = None,
        source: str | None = None,
        objects: bool = True,
        max_objects: int = 7,
        object_threshold: float = 0.5,
        object_order: str | None = None,
        max_words: int = 128,
        pairing: str = "random",
        normalize: Normalize = True,
    ) -> None:
        self.store = store = Store(path)
        lang = choose_language("lang", lang and language_code(lang), store.languages or ["en"])
        if source is not None:
            others = [other for other in store.languages if other != lang]
            source = choose_language("source", language_code(source), others)
        by_default = "score" if "object_scores" in store.arrays else "file"
        keys = {
            "target": lang,
            "source": source,
            "max_objects": max_objects,
            "object_threshold": object_threshold,
            "object_order": object_order or by_default,
            "max_words": max_words,
            "pairing": pairing,
            "normalize": normalize,
        }
        self.config, self._objects = validate(DataConfig, keys, "Dataset()"), objects
        self.lang: str | None = lang
        self._feeds: dict[tuple[Any, ...], Feed] = {}

    @property
    def splits(self) -> list[str]:
        """The names of its splits."""
        return list(self.store.split_names)

    @property
    def languages(self) -> list[str]:
        """The codes of all the languages that it has captions in."""
        return list(self.store.languages)

    @cached_property
    def scalings(self) -> dict[str, Scaling]:
        """The `centre` and the `scale` of "image" and of "objects", from the training split."""
        if not (self.config.normalize and self.store.arrays):
            return {}
        if "train" not in self.splits:
            raise MmcapError(
                f"{self.store.path} has no train split to take the features' scale from. Open it "
                "with the `dataset` method of a loaded model, or pass normalize=False."
            )
        split, task = self._open("train")
        names = sorted(task.inputs & FEATURES)
        return {name: fit_scaling(split, name, self.config) for name in names}

    @property
    def scale(self) -> float:
        """The number that the image vectors are divided by."""
        return self.scalings.get("image", Scaling()).scale

    def _task(self, split: Split) -> Task:
        inputs = set()
        if split.arrays:
            inputs.add("image")
        if self._objects and "object_features" in split.arrays:
            inputs |= {"objects", *(OBJECT_DETAILS & split.arrays.keys())}
        if self.config.source:
            inputs.add("source")
        return Task(str(self.config.target), frozenset(inputs), self.config.source)

    def _open(self, name: str) -> tuple[Split, Task]:
        split = self.store.split(name if name in self.splits else split_name(name))
        task = self._task(split)
        return task.captioned(split), task

    def _inputs(self, split: Split, task: Task, vocabulary: Vocabulary | None) -> SplitInputs:
        sources = None
        if task.source:
            if vocabulary is None:
                raise MmcapError("the source sentences need a vocabulary. Pass it to `inputs`.")
            sources = SourceSentences.encode(split.captions(task.source), vocabulary)
        return SplitInputs.of(split, task, self.config, 0, sources=sources, scalings=self.scalings)

    @checked
    def vocabulary(
        self,
        *,
        min_count: int = 3,
        rare_words: str = "unk",
        tokenizer: str | None = None,
        subwords: int | None = None,
        lowercase: bool = False,
    ) -> Vocabulary:
        """Learn a vocabulary from the training split's captions and any source sentences.

        Args:
            min_count: The number of times that a word must occur.
            rare_words: "unk" turns other words into UNK, and "drop" deletes them.
            tokenizer: "ptb", "unicode", "char" or "none". The default suits the languages.
            subwords: The size of a subword vocabulary to learn in place of words.
            lowercase: Whether the subwords are in lower case. Words are, unless the tokeniser
                is "none".

        >>> vocabulary = Dataset("data").vocabulary(min_count=1)
        >>> vocabulary.decode(vocabulary.encode("A black dog, or a zebra?"))
        'a black dog <unk> a <unk>'
        """
        keys = {"min_count": min_count, "rare_words": rare_words, "subwords": subwords}
        config = validate(
            DataConfig,
            asdict(self.config) | keys | {"tokenizer": tokenizer, "lowercase": lowercase},
            "vocabulary()",
        )
        split, task = self._open("train")
        return learn_vocabulary(
            config, tokenizer_of(config, "source" in task.inputs), task.sentences(split)
        )

    @checked
    def batches(
        self,
        split: str,
        vocabulary: Vocabulary,
        batch_size: int = 64,
        *,
        seed: int = 0,
        epoch: int = 0,
    ) -> Iterator[Batch]:
        """Yield every caption of a split once, in shuffled batches for training.

        A batch holds captions of similar length, so there are up to 16 shapes. Every batch has
        `batch_size` rows, and any padding rows have weight 0. The same `seed` and
        `epoch` give the same batches.

        >>> dataset = Dataset("data")
        >>> batches = dataset.batches("val", dataset.vocabulary(), batch_size=8, seed=0, epoch=1)
        >>> [len(batch["targets"]) for batch in batches]
        [8, 8, 8]
        """
        validate_field(NonNegativeInt, epoch, "epoch")
        if (key := (split, vocabulary, batch_size, seed)) not in self._feeds:
            train = validate(TrainConfig, {"batch_size": batch_size}, "batches()")
            config = validate(
                Config, {"seed": seed, "data": self.config, "train": train}, "batches()"
            )
            images, task = self._open(split)
            examples = Examples.encode(images.captions(task.lang), vocabulary)
            inputs = self._inputs(images, task, vocabulary)
            _check_coverage(vocabulary, images, task.lang)
            feed = Feed([(inputs, examples)], config)
            self._feeds = {k: x for k, x in self._feeds.items() if k[0] != split} | {key: feed}
        return cast(Iterator[Batch], self._feeds[key].epoch(epoch))

    @checked
    def inputs(
        self,
        split: str,
        vocabulary: Vocabulary | None = None,
        *,
        batch_size: int = 256,
        pad: bool = False,
    ) -> Iterator[Batch]:
        """Yield what a model reads for decoding: a row for each image, in the split's order.

        Args:
            split: The split's name.
            vocabulary: Needed only for source sentences. An image's first sentence is read.
            batch_size: The rows of a batch. The last batch can have fewer.
            pad: Whether to fill up the last batch, with rows whose "index" is -1, so that it can
                be shared evenly among devices.

        >>> [len(batch["image"]) for batch in Dataset("data").inputs("val", batch_size=8)]
        [8, 8, 4]
        """
        batch_size = validate_field(PositiveInt, batch_size, "batch_size")
        images, task = self._open(split)
        inputs = self._inputs(images, task, vocabulary)
        words = common_width(inputs.source_lengths.max())
        batches = in_batches(
            np.arange(len(images)), batch_size if pad else min(batch_size, len(images))
        )
        return (
            cast(
                Batch,
                inputs.gather(
                    rows if pad else rows[rows != FILLER], inputs.common_items, words=words
                ),
            )
            for rows in batches
        )

    @checked
    def references(self, split: str) -> References:
        """Return each image's captions as they were written, in the order of `inputs`.

        >>> references = Dataset("data", lang="de").references("test")
        >>> references.ids[0], references[0]
        ('scene00620.jpg', ['Ein grüner Vogel sitzt im Schnee mit einem Ball.'])
        """
        images, task = self._open(split)
        return References(images.captions(task.lang), images.ids, task.lang)
