"""A trained model, loaded once, that captions photographs or features."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from mmcap.base import limits
from mmcap.base.console import progress_bar
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.data.batches import FEATURES
from mmcap.data.loose import loose_split
from mmcap.data.objects import Item
from mmcap.data.recipe import Recipe
from mmcap.data.store import Origin
from mmcap.inference.captions import caption_all, search_for
from mmcap.inference.generate import described
from mmcap.inference.given import as_item
from mmcap.inference.request import Request
from mmcap.runs.ensemble import Runs, open_runs
from mmcap.runs.tasks import Task, task_for
from mmcap.vision.extractor import Extractor, Found

_AT_ONCE = 1024  # images whose features are in memory


def _is_photo(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | Image.Image)


def _is_single(given: Any) -> bool:
    return _is_photo(given) or isinstance(given, Mapping) or getattr(given, "ndim", 2) != 2


class Model:
    """Made by `mmcap.load`."""

    def __init__(self, runs: Runs, backbone: PathLike | None, detector: PathLike | None) -> None:
        self._runs = open_runs(runs)
        self._backbone, self._detector = (str(x) if x else None for x in (backbone, detector))
        everyone = [one for run in self._runs for one in (run, run.source) if one]
        self._widths = {k: n for run in everyone for k, n in run.widths.items() if k in FEATURES}
        if not self._widths:
            raise MmcapError(f"{self._runs[0].path} reads no image. Use `mmcap translate`.")
        self._seeing = next(run for run in everyone if FEATURES & run.widths.keys())
        self._trained = [run.best() for run in self._runs]

    @property
    def languages(self) -> tuple[str, ...]:
        """Those that it writes, the default first."""
        return self._runs[0].config.targets

    @cached_property
    def _extractor(self) -> Extractor:
        run = self._seeing
        if not (recipe := run.recipe or (Recipe(self._backbone) if self._backbone else None)):
            raise MmcapError(
                f"{run.path} does not record how its features were made from photographs. Train "
                "on the output of `mmcap extract`, or name the same network with --backbone."
            )
        detector = None
        if "objects" in self._widths and not (detector := recipe.detector or self._detector):
            raise MmcapError(
                f"{run.path} reads objects, and records no detector. Name one with --detector, "
                "such as facebook/detr-resnet-50."
            )
        recipe = replace(recipe, detector=detector, boxes=None)
        return Extractor(recipe, self._backbone, self._detector)

    def _task(self, lang: str | None, sourced: bool) -> Task:
        run = self._runs[0]
        task = task_for(run.config, None, lang or (run.config.translates_into if sourced else None))
        if sourced and task.source is None:
            raise MmcapError(
                f"{run.path} reads no sentence when it writes {task.lang}. Leave out --source."
            )
        if not sourced and task.source and not task.has_both:
            raise MmcapError(f"{run.path} writes {task}. Pass that sentence with --source.")
        return task if sourced or not task.source else task.without("source")

    def _features(self, images: Sequence[Any]) -> Iterator[Found]:
        photos = [x if isinstance(x, Image.Image) else Path(x) for x in images if _is_photo(x)]
        extracted = self._extractor(photos) if photos else iter(())
        with progress_bar() as bar:
            task = bar.add_task("looking", total=len(images), rate="")
            for image in images:
                found = next(extracted) if _is_photo(image) else as_item(image, self._widths)
                bar.advance(task)
                yield found

    def _write(
        self, items: list[Item], texts: list[Any], request: Request, origin: Origin
    ) -> Iterator[dict[str, Any]]:
        if "image" not in self._widths:
            items = [{name: x for name, x in item.items() if name != "image"} for item in items]
        split = loose_split(items, texts, origin)
        members = [request.member(one, split, 0) for one in self._trained]
        for row, caption in enumerate(caption_all(members, request.search)):
            yield described(caption, members[0].columns, row)

    def describe(
        self,
        images: Any,
        *,
        lang: str | None = None,
        source: str | Iterable[str] | None = None,
        n_best: int | None = None,
        attention: bool = False,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> list[dict[str, Any]]:
        """As `caption`, but a dict for each image, with `lang` and what `generate` gives.

        A photograph that cannot be read has an `error` in place of a `caption`.
        """
        images = [images] if _is_single(images) else list(images)
        sources = [source] * len(images) if isinstance(source, str | None) else list(source)
        if len(sources) != len(images):
            raise MmcapError(f"there are {len(sources):,} sources for {len(images):,} images.")
        for sentence in filter(None, sources):
            limits.check_caption(sentence, "the source")
        task, config = self._task(lang, source is not None), self._runs[0].config
        if n_best and beam is None and (temperature, top_k, seed) == (None, None, None):
            beam = max(n_best, config.decode.beam)
        search = search_for(
            config,
            {"beam": beam, "length_penalty": length_penalty, "no_repeat": no_repeat},
            {"temperature": temperature, "top_k": top_k, "seed": seed},
        )
        request = Request(replace(search, n_best=n_best, attention=attention), task.lang)
        recipe = self._extractor.recipe if images and all(map(_is_photo, images)) else None
        origin = Origin(recipe.name, recipe=recipe) if recipe else Origin()
        results: list[dict[str, Any]] = []
        pairs = zip(self._features(images), sources, strict=True)
        while chunk := list(islice(pairs, _AT_ONCE)):
            items = [item for item, _ in chunk if not isinstance(item, MmcapError)]
            texts = [
                {task.source: [s]} if task.source else {} for x, s in chunk if isinstance(x, dict)
            ]
            written = self._write(items, texts, request, origin)
            for item, _ in chunk:
                result = {"error": str(item)} if isinstance(item, MmcapError) else next(written)
                results.append({"lang": task.lang, **result})
        for found in (x for result in results for x in result.get("objects", ())) if recipe else ():
            found["name"] = self._extractor.labels.get(str(found["label"]))
        return results

    def caption(self, images: Any, **options: Any) -> list[str]:
        """A caption for each image: a path, a PIL image, or features.

        Features are an image vector, or a dict with the vector as "image" and a row for each of
        its "objects". A matrix is a vector for each image. `lang` picks the language, and `source`
        is a sentence to translate, for all images or for each. The decoding options are those of
        `generate`.
        """
        results = self.describe(images, **options)
        if errors := [result["error"] for result in results if "error" in result]:
            raise MmcapError(" ".join(errors[:5]))
        return [result["caption"] for result in results]


def load(
    model: Runs = "captioner", *, backbone: PathLike | None = None, detector: PathLike | None = None
) -> Model:
    """Load a shipped model by name, a run's folder, or several as an ensemble.

    Photographs go through the extractor that the run records. `backbone` and `detector` name
    folders with its weights, for a machine that cannot download them.
    """
    return Model(model, backbone, detector)
