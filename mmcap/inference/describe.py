"""Describing images and sentences that belong to no data set, as a user hands them over."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from sentencex import segment

from mmcap.config.decoding import DecodeOptions
from mmcap.data.batches import FEATURES, OBJECT_DETAILS, Task
from mmcap.data.rows import Item
from mmcap.data.store import Origin, Recipe, Split, loose_split
from mmcap.inference.inputs import member_inputs, reads, tasks_for
from mmcap.inference.pretrained import extracts_features
from mmcap.inference.search import Caption, described, note_cut_off
from mmcap.io import limits
from mmcap.io.console import progress_bar
from mmcap.io.errors import MmcapError
from mmcap.text.tokenizer import is_unspaced
from mmcap.vision.extractor import Extractor, Found
from mmcap.vision.photos import photo_names
from mmcap.vision.sentences import MATCH, SentenceEncoder, warn_of_language

if TYPE_CHECKING:
    from mmcap.inference.model import Model

_AT_ONCE = 1024  # images whose features are in memory
# A sentence of so many tokens is never cut. A longer one may be, into parts of half that length.
_SHORT_SOURCE = 48
_CHANNELS = (1, 3, 4)


def _is_photo(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | Image.Image)


def _is_pixels(given: Any) -> bool:
    """Features are a vector of floats, so bytes in a matrix are a grey picture."""
    axes = getattr(given, "ndim", 0)
    return axes == 3 or (axes == 2 and given.dtype == np.uint8)


def _picture(given: Any) -> Image.Image:
    pixels = np.asarray(given)
    most = 1 if pixels.dtype.kind == "f" else 255
    has_channels = pixels.ndim == 2 or pixels.shape[2] in _CHANNELS
    if not (pixels.size and has_channels and 0 <= pixels.min() <= pixels.max() <= most):
        raise MmcapError(
            f"an array of {pixels.dtype} with the shape {pixels.shape} is no picture. Pixels have "
            "the axes (height, width, channels), and are integers to 255 or floats from 0 to 1."
        )
    pixels = np.round(pixels * (255 / most)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def as_images(given: Any) -> list[Any]:
    """One image or several, as a list of paths, PIL images and features."""
    is_vector = getattr(given, "ndim", 2) < 2
    if _is_photo(given) or _is_pixels(given) or is_vector or isinstance(given, Mapping):
        given = [given]
    elif not isinstance(given, Iterable):
        raise TypeError(f"images must be paths, PIL images or features, not {given!r:.60}.")
    images: list[Any] = []
    for one in given:
        if isinstance(one, str | os.PathLike) and Path(one).is_dir():
            images += photo_names(Path(one))
        else:
            images.append(_picture(one) if _is_pixels(one) else one)
    return images


def _numbers(given: Any, name: str, *axes: int | str) -> np.ndarray:
    """The array, if it has these axes. One that is given by name may have any size."""
    try:
        array = np.asarray(given, np.float32)
    except (TypeError, ValueError) as error:
        raise MmcapError(
            f"{given!r:.60} is no path, PIL image or array of features. Pass one of those."
        ) from error
    sizes = zip(array.shape, axes, strict=False)
    fits = array.ndim == len(axes) and all(isinstance(x, str) or n == x for n, x in sizes)
    if not (fits and np.isfinite(array).all()):
        raise MmcapError(
            f"the {name} have the shape {array.shape}, and this model needs finite numbers of the "
            f"shape ({', '.join(map(str, axes))}). Pixels have the axes (height, width, channels)."
        )
    return array


def _as_item(given: Any, widths: Mapping[str, int]) -> Item:
    """An image vector, or a mapping with "image" and "objects", the best object first."""
    parts = given if isinstance(given, Mapping) else {"image": given}
    needed = {"image" if "image" in widths else "objects", *(OBJECT_DETAILS & widths.keys())}
    if not needed <= parts.keys() <= FEATURES | OBJECT_DETAILS:
        keys = " and ".join(map(repr, sorted(needed)))
        raise MmcapError(f"features need the key {keys}, and may have 'image' and 'objects'.")
    item = {}
    if "image" in widths:
        item["image"] = _numbers(parts["image"], "image features", widths["image"])
    if width := widths.get("objects"):
        objects = parts.get("objects", np.zeros((0, width)))
        item["features"] = _numbers(objects, "objects' features", "objects", width)
        count = len(item["features"])
        unknown: dict[str, Any] = {"boxes": [0, 0, 1, 1], "scores": 1, "labels": 0}
        for name, default in unknown.items():
            shape = (count, *np.shape(default))
            values = parts.get(f"object_{name}", np.broadcast_to(default, shape))
            item[name] = _numbers(values, f"objects' {name}", *shape)
        item["labels"] = item["labels"].astype(np.int32)
    return item


class FeatureSource:
    """Finds the features for a model and its source models. It loads networks on first use."""

    def __init__(self, model: "Model") -> None:
        readers = [one for member in model.members for one in (member, member.source) if one]
        seeing = [one for one in readers if FEATURES & one.metadata.widths.keys()]
        self._name, self._known = (seeing or readers)[0].name, [one.metadata for one in seeing]
        self._backbone, self._detector = model.backbone, model.detector
        if model.base is not None and extracts_features(model.config):
            self._backbone = self._backbone or model.base.published.name
        self.widths = {
            name: width
            for known in self._known
            for name, width in known.widths.items()
            if name in FEATURES | OBJECT_DETAILS
        }

    @cached_property
    def extractor(self) -> Extractor:
        known = self._known[0]
        if not (recipe := known.recipe or (Recipe(self._backbone) if self._backbone else None)):
            raise MmcapError(
                f"{self._name} does not record how its features were made from photographs. Train "
                "on the output of `mmcap extract`, or name the same network with --backbone."
            )
        detector = None
        needs_objects = "objects" in self.widths or known.image_is_mean
        if needs_objects and not (detector := recipe.detector or self._detector):
            raise MmcapError(
                f"{self._name} reads objects, and records no detector. Name one with --detector, "
                "such as facebook/detr-resnet-50."
            )
        recipe = replace(recipe, detector=detector, boxes=None)
        return Extractor(recipe, self._backbone, self._detector)

    @cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        if "image" not in self.widths or (recipe := self._known[0].recipe) is None:
            raise MmcapError(f"{self._name} reads no SigLIP vectors. Use `mmcap match` instead.")
        return SentenceEncoder(recipe, self._backbone)

    def origin(self, images: Sequence[Any]) -> Origin:
        if images and all(map(_is_photo, images)):
            return Origin(self.extractor.recipe.name, recipe=self.extractor.recipe)
        return Origin()

    def features(self, images: Sequence[Any]) -> Iterator[Found]:
        photos = [x if isinstance(x, Image.Image) else Path(x) for x in images if _is_photo(x)]
        extracted = self.extractor(photos) if photos else iter(())
        widths = self.widths
        has_objects = any(isinstance(x, Mapping) and "objects" in x for x in images)
        seeing = [known for known in self._known if "image" in known.widths]
        if has_objects and seeing and all(known.image_is_mean for known in seeing):
            # As in training, the objects' mean is the image vector.
            widths = {"objects" if k == "image" else k: x for k, x in widths.items()}
        with progress_bar() as bar:
            task = bar.add_task("looking", total=len(images), rate="")
            for image in images:
                found = next(extracted) if _is_photo(image) else _as_item(image, widths)
                bar.advance(task)
                yield found


def as_sources(source: str | Iterable[str] | None, count: int | None) -> list[str]:
    """A text for each of `count` images, which is empty if there is no source."""
    if source is None:
        return [""] * (count or 0)
    if isinstance(source, str):
        source = [source] * (1 if count is None else count)
    sources = list(source)
    if count not in (None, len(sources)):
        raise MmcapError(f"there are {len(sources):,} sources for {count:,} images.")
    for number, text in enumerate(sources, 1):
        limits.check_caption(text, "the source" if len(sources) == 1 else f"source {number}")
    return sources


def loose_tasks(model: "Model", sees: bool, has_source: bool, lang: str | None) -> list[Task]:
    """The members' tasks for images, source sentences or both. Refuse what the model cannot do."""
    if not sees and not has_source:
        raise MmcapError("pass images, source sentences or both.")
    if sees and not model.feature_source.widths:
        raise MmcapError(f"{model.name} reads no image. Use `mmcap translate`.")
    if lang is None and has_source:
        lang = model.config.translates_into
    texts = {model.config.data.source or "": [""]} if has_source else {}
    tasks = tasks_for(model, loose_split([{"image": np.zeros(1)} if sees else {}], [texts]), lang)
    for member, task in zip(model.members, tasks, strict=True):
        if not sees and task.source is None:
            raise MmcapError(
                f"{member.name} writes {task}, and reads no sentence. Choose another --model or "
                "--lang."
            )
        if not sees and reads(member, task, "image"):
            raise MmcapError(f"{member.name} needs an image too. Use `mmcap caption --source`.")
        if not has_source and task.source:
            raise MmcapError(f"{member.name} writes {task}. Pass that sentence with --source.")
    if has_source and tasks[0].source is None:
        raise MmcapError(
            f"{model.name} reads no sentence when it writes {tasks[0].lang}. Leave out --source."
        )
    return tasks


def as_split(model: "Model", items: list[Item], sources: Sequence[str], origin: Origin) -> Split:
    if "image" not in model.feature_source.widths:
        items = [{name: x for name, x in item.items() if name != "image"} for item in items]
    lang = model.config.data.source
    return loose_split(items, [{lang: [text]} if lang else {} for text in sources], origin)


def _cut(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Halve a text until its parts fit: after a comma if one is near, or else at a space."""
    if fits(text) or len(text) < 2:
        return [text]
    middle = len(text) // 2
    for pattern in (r"[,;:]\s|[，、；：]", r"\s", r"."):
        ends = (found.end() for found in re.finditer(pattern, text))
        if near := [end for end in ends if abs(end - middle) <= middle // 2]:
            break
    end = min(near, key=lambda end: abs(end - middle))
    return [*_cut(text[:end], fits), *_cut(text[end:], fits)]


def _source_parts(model: "Model", text: str, options: DecodeOptions) -> list[str]:
    """A model that learnt from single sentences drops text if it is given more at a time.

    A part is also short enough for its translation to end within the length limit.
    """
    reader = model.source or model
    limit = max(options.max_length, model.options.max_length)
    # A published tokeniser may spend far more tokens on the translation than on English.
    room = limit * 3 // 4 if model.base is None else limit // 2
    most = max(_SHORT_SOURCE, min(reader.config.data.max_words, room))

    def fits(part: str, tokens: int) -> bool:
        return len(reader.vocabulary.encode(part)) <= tokens

    if model.metadata.reads_paragraphs and fits(text, most):
        return [text]
    parts: list[str] = []
    for sentence in segment(model.config.data.source or "", text):
        tokens = most if fits(sentence, most) else _SHORT_SOURCE // 2
        parts += filter(None, map(str.strip, _cut(sentence, partial(fits, tokens=tokens))))
    if len(parts) > 1 and (options.n_best or options.attention):
        raise MmcapError(
            f"the source {text[:40]!r} is translated in {len(parts):,} parts. For --n-best, "
            "--attention or --pictures, pass one short sentence."
        )
    return parts or [text]


def _joined(parts: Sequence[Caption], lang: str) -> Caption:
    if len(parts) == 1:
        return parts[0]
    text = ("" if is_unspaced(lang) else " ").join(part.text for part in parts if part.text)
    logprobs = [part.logprob for part in parts if part.logprob is not None]
    ended, length = all(part.ended for part in parts), sum(part.length for part in parts)
    return Caption(text, ended, length, sum(logprobs) if logprobs else None, [], None)


def _write(
    model: "Model",
    tasks: list[Task],
    options: DecodeOptions,
    given: Sequence[tuple[Item, str, int]],
    origin: Origin,
) -> list[dict[str, Any]]:
    """A result for each given image, which has its features, its source and its position."""
    if not given:
        return []
    parts = [_source_parts(model, x, options) if tasks[0].source else [x] for _, x, _ in given]
    owners = [number for number, own in enumerate(parts) for _ in own]
    items, positions = [given[n][0] for n in owners], [given[n][2] for n in owners]
    split = as_split(model, items, [part for own in parts for part in own], origin)
    inputs = member_inputs(model, split, tasks)
    found = iter(model.search(inputs, options, positions))
    captions = [_joined(list(islice(found, len(own))), tasks[0].lang) for own in parts]
    note_cut_off(captions, options)
    # Only attention looks at the row, and with attention each image has one row.
    return [
        described(caption, inputs[0], row) | ({} if caption.ended else {"cut_off": True})
        for row, caption in enumerate(captions)
    ]


def _add_matches(
    encoder: SentenceEncoder, results: list[dict[str, Any]], items: list[Item]
) -> None:
    """Add its match with the photograph to each caption, and to each of the n best."""
    entries, vectors = [], []
    for result, item in zip(results, items, strict=True):
        own = [result, *result.get("n_best", ())]
        entries += own
        vectors += [item["image"]] * len(own)
    if entries:
        found = encoder.match([entry["caption"] for entry in entries], np.stack(vectors))
        for entry, score in zip(entries, found.tolist(), strict=True):
            entry[MATCH] = score


def _numbered(sources: list[str], positions: Iterable[int] | None) -> list[tuple[str, int]]:
    positions = range(len(sources)) if positions is None else list(positions)
    if len(positions) != len(sources) or min(positions, default=0) < 0:
        raise MmcapError(f"positions must be {len(sources):,} numbers, none of them negative.")
    return list(zip(sources, positions, strict=True))


def describe(
    model: "Model",
    images: Any,
    source: str | Iterable[str] | None,
    lang: str | None,
    match: bool,
    positions: Iterable[int] | None,
    options: DecodeOptions,
) -> list[dict[str, Any]]:
    """See `Model.describe`."""
    tasks = loose_tasks(model, images is not None, source is not None, lang)
    lang, networks = tasks[0].lang, model.feature_source
    if images is None:
        if match:
            raise MmcapError("--match compares a caption with its photograph. Pass images.")
        lines = _numbered(as_sources(source, None), positions)
        given: Any = [({}, text, position) for text, position in lines if text.strip()]
        written = iter(_write(model, tasks, options, given, Origin()))
        return [
            {"lang": lang, **(next(written) if x.strip() else {"caption": ""})} for x, _ in lines
        ]
    images = as_images(images)
    lines = _numbered(as_sources(source, len(images)), positions)
    origin, encoder = networks.origin(images), networks.sentence_encoder if match else None
    if encoder:
        warn_of_language(lang)
    results, pairs = [], zip(networks.features(images), lines, strict=True)
    while chunk := list(islice(pairs, _AT_ONCE)):
        given = [(item, *line) for item, line in chunk if not isinstance(item, MmcapError)]
        done = _write(model, tasks, options, given, origin)
        if encoder:
            _add_matches(encoder, done, [item for item, _, _ in given])
        written = iter(done)
        for item, _ in chunk:
            result = {"error": str(item)} if isinstance(item, MmcapError) else next(written)
            results.append({"lang": lang, **result})
    if origin.recipe is not None:
        for found in (one for result in results for one in result.get("objects", ())):
            found["name"] = networks.extractor.labels.get(str(found["label"]))
    return results
