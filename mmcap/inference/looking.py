"""The features that a loaded model reads, extracted from photographs or taken as they are given."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from mmcap.base.console import progress_bar
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.data.recipe import Recipe
from mmcap.data.store import Origin
from mmcap.data.task import FEATURES
from mmcap.inference.given import as_item
from mmcap.runs.run import Run
from mmcap.vision.extractor import Extractor, Found
from mmcap.vision.sentences import SentenceEncoder


def _is_photo(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | Image.Image)


def _is_single(given: Any) -> bool:
    return _is_photo(given) or isinstance(given, Mapping) or getattr(given, "ndim", 2) != 2


def as_images(given: Any) -> list[Any]:
    """One image or several, as a list."""
    if _is_single(given):
        return [given]
    if not isinstance(given, Iterable):
        raise TypeError(f"images must be paths, PIL images or features, not {given!r:.60}.")
    return list(given)


class FeatureSource:
    """Finds the features for some runs and their source models. It loads networks on first use."""

    def __init__(
        self, runs: Sequence[Run], backbone: PathLike | None, detector: PathLike | None
    ) -> None:
        self._runs = [one for run in runs for one in (run, run.source) if one]
        self._backbone, self._detector = (str(x) if x else None for x in (backbone, detector))
        self.widths = {
            name: width
            for run in self._runs
            for name, width in run.widths.items()
            if name in FEATURES
        }

    @cached_property
    def extractor(self) -> Extractor:
        run = next(run for run in self._runs if FEATURES & run.widths.keys())
        if not (recipe := run.recipe or (Recipe(self._backbone) if self._backbone else None)):
            raise MmcapError(
                f"{run.path} does not record how its features were made from photographs. Train "
                "on the output of `mmcap extract`, or name the same network with --backbone."
            )
        detector = None
        needs_objects = "objects" in self.widths or run.metadata.image_is_mean
        if needs_objects and not (detector := recipe.detector or self._detector):
            raise MmcapError(
                f"{run.path} reads objects, and records no detector. Name one with --detector, "
                "such as facebook/detr-resnet-50."
            )
        recipe = replace(recipe, detector=detector, boxes=None)
        return Extractor(recipe, self._backbone, self._detector)

    @cached_property
    def sentence_encoder(self) -> SentenceEncoder:
        run = self._runs[0]
        if run.recipe is None or "image" not in run.widths:
            raise MmcapError(f"{run.path} reads no SigLIP vectors. Use `mmcap match` instead.")
        return SentenceEncoder(run.recipe, self._backbone)

    def origin(self, images: Sequence[Any]) -> Origin:
        if images and all(map(_is_photo, images)):
            return Origin(self.extractor.recipe.name, recipe=self.extractor.recipe)
        return Origin()

    def features(self, images: Sequence[Any]) -> Iterator[Found]:
        photos = [x if isinstance(x, Image.Image) else Path(x) for x in images if _is_photo(x)]
        extracted = self.extractor(photos) if photos else iter(())
        widths = self.widths
        has_objects = any(isinstance(x, Mapping) and "objects" in x for x in images)
        seeing = [run for run in self._runs if "image" in run.widths]
        if has_objects and seeing and all(run.metadata.image_is_mean for run in seeing):
            widths = {"objects": widths["image"]}  # as in training, their mean is the image vector
        with progress_bar() as bar:
            task = bar.add_task("looking", total=len(images), rate="")
            for image in images:
                found = next(extracted) if _is_photo(image) else as_item(image, widths)
                bar.advance(task)
                yield found
