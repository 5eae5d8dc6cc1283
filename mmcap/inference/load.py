"""A trained model, loaded once, that captions photographs or features."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, cast

import jax
import numpy as np

from mmcap.base import limits
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.config.decoding import (
    DecodeOptions,
    resolve_options,
    takes_decode_options,
    turns_on_sampling,
)
from mmcap.data import Batch, Dataset, Vocabulary
from mmcap.data.batches import common_width
from mmcap.data.loose import loose_split
from mmcap.data.objects import Item
from mmcap.data.store import Origin, Split
from mmcap.inference.captions import caption_all, described
from mmcap.inference.looking import FeatureSource, as_images
from mmcap.inference.request import Request
from mmcap.inference.run_dataset import RunDataset
from mmcap.inference.translate import translation_request
from mmcap.models import Captioner
from mmcap.runs.ensemble import RunNames, open_runs
from mmcap.runs.run import Checkpoint, Trained
from mmcap.vision.extractor import Found
from mmcap.vision.sentences import MATCH, SentenceEncoder, warn_of_language

_AT_ONCE = 1024  # images whose features are in memory


def _sources(source: str | Iterable[str] | None, count: int) -> list[str]:
    """A sentence for each of so many images, which is empty if there is no source."""
    sources = [source or ""] * count if isinstance(source, str | None) else list(source)
    if len(sources) != count:
        raise MmcapError(f"there are {len(sources):,} sources for {count:,} images.")
    for sentence in sources:
        limits.check_caption(sentence, "the source")
    return sources


def _add_matches(
    encoder: SentenceEncoder, results: list[dict[str, Any]], items: list[Found]
) -> None:
    """Add its match with the photograph to each caption, and to each of the n best."""
    entries, vectors = [], []
    for result, item in zip(results, items, strict=True):
        if not isinstance(item, MmcapError):
            own = [result, *result.get("n_best", ())]
            entries += own
            vectors += [item["image"]] * len(own)
    if entries:
        found = encoder.match([entry["caption"] for entry in entries], np.stack(vectors))
        for entry, score in zip(entries, found.tolist(), strict=True):
            entry[MATCH] = score


class Model:
    """A trained model or an ensemble, as `mmcap.load` returns it."""

    def __init__(
        self,
        runs: RunNames,
        backbone: PathLike | None,
        detector: PathLike | None,
        checkpoint: Checkpoint,
    ) -> None:
        self._runs = open_runs(runs)
        self._looking = FeatureSource(self._runs, backbone, detector)
        self._trained = [run.load(checkpoint) for run in self._runs]

    @property
    def _single(self) -> Trained:
        if len(self._trained) > 1:
            raise MmcapError("an ensemble has several modules. Load each of its runs alone.")
        return self._trained[0]

    @property
    def languages(self) -> tuple[str, ...]:
        """The languages that it writes, the default first."""
        return self._runs[0].config.targets

    @property
    def module(self) -> Captioner:
        """The Flax module."""
        return self._single.run.model

    @property
    def params(self) -> dict[str, Any]:
        """A copy of its parameters, which you may change or donate."""
        return jax.tree.map(jax.numpy.array, jax.device_get(self._single.params))

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary that it was trained with."""
        return self._runs[0].vocabulary

    @property
    def options(self) -> DecodeOptions:
        """The decoding options of its config."""
        return resolve_options(self._runs[0].config.decode, {})

    @checked
    def dataset(
        self, path: PathLike | None = None, *, lang: str | None = None, without: str | None = None
    ) -> Dataset:
        """Open a data set so that its batches are made as in this model's training.

        Args:
            path: The data set. The default is the one that the model was trained on.
            lang: The language to write, if the model knows several.
            without: "image" or "source", to withhold that input from a model that reads both.

        >>> model = load("run")
        >>> batch = next(model.dataset().batches("train", model.vocabulary, batch_size=8))
        >>> model.module.apply({"params": model.params}, batch).shape[-1] == len(model.vocabulary)
        True
        """
        return RunDataset(self._single.run, path, lang, without)

    @checked
    def inputs(
        self,
        images: Any = None,
        *,
        source: str | Iterable[str] | None = None,
        lang: str | None = None,
    ) -> Batch:
        """Turn images, source sentences or both into one batch for `decoding.decode`.

        The arguments are those of `caption`.

        >>> model = load("translator-en-de")
        >>> model.inputs(source=["A dog runs.", "Two men sit."])["source"].shape
        (2, 16)
        """
        models = [self._single]
        if images is None:
            sentences = [source] if isinstance(source, str) else list(source or ())
            if not sentences:
                raise MmcapError("pass images, source sentences or both.")
            request, split = translation_request(
                models, _sources(sentences, len(sentences)), lang, {}
            )
        else:
            if not (images := as_images(images)):
                raise MmcapError("pass at least one image.")
            request, items = self._request(lang, source is not None, {}), []
            for found in self._looking.features(images):
                if isinstance(found, MmcapError):
                    raise found
                items.append(found)
            split = self._split(items, _sources(source, len(items)), self._looking.origin(images))
        inputs = request.members(split)[0].inputs
        words = common_width(inputs.source_lengths.max())
        return cast(Batch, inputs.gather(np.arange(len(split)), inputs.common_items, words=words))

    def _request(self, lang: str | None, has_source: bool, options: dict[str, Any]) -> Request:
        run = self._runs[0]
        if not self._looking.widths:
            raise MmcapError(f"{run.path} reads no image. Use `mmcap translate`.")
        if lang is None and has_source:
            lang = run.config.translates_into
        # The tasks depend only on whether there are features and a source sentence.
        texts = {run.config.data.source or "": [""]} if has_source else {}
        like = loose_split([{"image": np.zeros(1)}], [texts])
        request = Request.resolve(self._trained, like, lang, None, options)
        if has_source and request.task.source is None:
            raise MmcapError(
                f"{run.path} reads no sentence when it writes {request.task.lang}. "
                "Leave out --source."
            )
        if not has_source and request.task.source:
            raise MmcapError(f"{run.path} writes {request.task}. Pass that sentence with --source.")
        return request

    def _split(self, items: list[Item], sources: Sequence[str], origin: Origin) -> Split:
        if "image" not in self._looking.widths:
            items = [{name: x for name, x in item.items() if name != "image"} for item in items]
        lang = self._runs[0].config.data.source
        return loose_split(items, [{lang: [text]} if lang else {} for text in sources], origin)

    def _describe(
        self, chunk: list[tuple[Found, str]], request: Request, origin: Origin, first: int
    ) -> Iterator[dict[str, Any]]:
        """A result for each image of the chunk, whose features or error have been found."""
        readable = [(item, text) for item, text in chunk if not isinstance(item, MmcapError)]
        written: Iterator[dict[str, Any]] = iter(())
        if readable:
            split = self._split([item for item, _ in readable], [x for _, x in readable], origin)
            members = request.members(split)
            places = [n for n, (x, _) in enumerate(chunk, first) if not isinstance(x, MmcapError)]
            captions = enumerate(caption_all(members, request.options, places))
            written = (described(caption, members[0].inputs, row) for row, caption in captions)
        for item, _ in chunk:
            result = {"error": str(item)} if isinstance(item, MmcapError) else next(written)
            yield {"lang": request.task.lang, **result}

    @checked
    @takes_decode_options()
    def describe(
        self,
        images: Any,
        *,
        lang: str | None = None,
        source: str | Iterable[str] | None = None,
        match: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Caption images as `caption` does, but return a dict for each.

        A dict has "lang" and "caption", and the keys that `n_best` and `attention` add. For a
        photograph that cannot be read, it has "error" in place of "caption". With `match`, a model
        that reads SigLIP features adds "siglip_cosine", the score of `mmcap.match`.

        >>> import numpy as np
        >>> (result,) = load("run").describe(np.ones(32), n_best=2)
        >>> sorted(result), len(result["n_best"])
        (['caption', 'lang', 'n_best'], 2)
        """
        return self._describe_all(as_images(images), 0, lang, source, match, **options)

    def _describe_all(
        self,
        images: list[Any],
        first: int,
        lang: str | None = None,
        source: str | Iterable[str] | None = None,
        match: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """`first` is the first image's position in a longer job, on which its samples depend."""
        sources = _sources(source, len(images))
        if options.get("n_best") and options.get("beam") is None and not turns_on_sampling(options):
            options["beam"] = max(options["n_best"], self._runs[0].config.decode.beam)
        request = self._request(lang, source is not None, options)
        origin = self._looking.origin(images)
        results: list[dict[str, Any]] = []
        pairs = zip(self._looking.features(images), sources, strict=True)
        encoder = self._looking.sentence_encoder if match else None
        if encoder:
            warn_of_language(request.task.lang)
        while chunk := list(islice(pairs, _AT_ONCE)):
            done = list(self._describe(chunk, request, origin, first + len(results)))
            if encoder:
                _add_matches(encoder, done, [item for item, _ in chunk])
            results += done
        if origin.recipe is not None:
            for found in (one for result in results for one in result.get("objects", ())):
                found["name"] = self._looking.extractor.labels.get(str(found["label"]))
        return results

    def caption(self, images: Any, **options: Any) -> list[str]:
        """Return a caption for each image.

        Args:
            images: One image or a list of them. An image is a path, a PIL image, a feature vector,
                or a dict with the vector as "image" and a matrix of "objects", best first. A
                2-D array is read as one feature vector in each row, for different images.
            options: `lang` is the language to write. `source` is a sentence to translate, for all
                images or for each. `batch_size` is the most images to decode at once. The other
                fields of `DecodeOptions` apply too.

        Raises:
            MmcapError: If a photograph cannot be read.

        >>> import numpy as np
        >>> len(load("run").caption(np.ones((5, 32)), batch_size=2))
        5
        """
        results = self.describe(images, **options)
        if errors := [result["error"] for result in results if "error" in result]:
            raise MmcapError(" ".join(errors[:5]))
        return [result["caption"] for result in results]


@checked
def load(
    model: RunNames = "captioner",
    *,
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    checkpoint: Checkpoint = "best",
) -> Model:
    """Load a trained model.

    Args:
        model: A shipped model's name or a run's folder. A list of them is an ensemble.
        backbone: A folder with the weights of the backbone that the run records, for a machine
            that cannot download them.
        detector: The same for its detector.
        checkpoint: "best", "last" or an epoch.

    >>> load("captioner").languages
    ('en', 'de')
    """
    return Model(model, backbone, detector, checkpoint)
