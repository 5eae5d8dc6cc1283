"""Photographs to an image vector and objects, by a recipe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import jax
import numpy as np
from PIL import Image

from mmcap.base import devices
from mmcap.base.errors import MmcapError
from mmcap.data.objects import Item
from mmcap.data.recipe import Recipe
from mmcap.data.stream import in_threads
from mmcap.ingest.features.maps import pool
from mmcap.vision.networks import Network, check_digest
from mmcap.vision.photos import Photo, load

Found = Item | MmcapError  # "image", and with objects their features, boxes, scores and labels
Pictures = list[np.ndarray]  # what the backbone sees, and what any detector sees
Seen = tuple[Pictures | MmcapError, Item | None]  # with any boxes that the user gives

_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 4, 64
_DETAIL = 3  # a JPEG is decoded to at least this many times the size that it is squashed to


class Extractor:
    """`backbone` and `detector` name other places for the recipe's weights."""

    def __init__(
        self, recipe: Recipe, backbone: str | None = None, detector: str | None = None
    ) -> None:
        self._networks = {"backbone": Network("backbone", backbone or recipe.backbone, recipe.size)}
        if recipe.detector is not None:
            name = detector or recipe.detector
            self._networks["detector"] = Network("detector", name, recipe.detector_size)
        for role, network in self._networks.items():
            check_digest(recipe, role, network.name, network.digest)
        found = self._networks.get("detector")
        self.labels = found.labels if found else {}
        self.recipe = replace(
            recipe,
            backbone=self._networks["backbone"].name,
            detector=found.name if found else None,
            digests={role: network.digest for role, network in self._networks.items()},
        )

    def _pictures(self, photo: Photo) -> Pictures | MmcapError:
        """The detector sees the squashed picture enlarged, so both see the same detail."""
        try:
            picture = load(photo, _DETAIL * self.recipe.size)
        except MmcapError as error:
            return error
        sizes = (self.recipe.size, self.recipe.detector_size)[: len(self._networks)]
        return [
            np.asarray(picture := picture.resize((n, n), Image.Resampling.BICUBIC)) for n in sizes
        ]

    def _objects(self, grid: np.ndarray, detected: Item) -> Item:
        """The best above the threshold. Boxes without scores count as sure, the largest first."""
        boxes = detected["boxes"].clip(0, 1)
        scores = detected.get("scores", np.ones(len(boxes), np.float32))
        order = np.lexsort((-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), -scores))
        kept = order[scores[order] > self.recipe.threshold][: self.recipe.max_objects]
        return {
            "features": pool(grid, boxes[kept]).astype(np.float16),
            "boxes": boxes[kept].astype(np.float32),
            "scores": scores[kept],
            "labels": detected.get("labels", np.zeros(len(boxes)))[kept].astype(np.int32),
        }

    def _batch(self, pictures: Sequence[Pictures], boxes: Sequence[Item | None]) -> list[Item]:
        rows = np.arange(devices.common_rows(len(pictures))) % len(pictures)
        seen = [np.stack(own)[rows] for own in zip(*pictures, strict=True)]
        detector = self._networks.get("detector")
        vector_only = detector is None and all(given is None for given in boxes)
        vectors, grids = self._networks["backbone"](seen[0], vector_only)
        detected = detector(seen[1]) if detector else None
        items = []
        for row, given in enumerate(boxes):
            own = {name: x[row] for name, x in detected.items()} if detected else given
            objects = {} if own is None else self._objects(grids[row], own)
            items.append({"image": vectors[row].astype(np.float16), **objects})
        return items

    def _found(self, batch: list[Seen]) -> list[Found]:
        whole = [(x, given) for x, given in batch if not isinstance(x, MmcapError)]
        items = iter(self._batch(*zip(*whole, strict=True)) if whole else ())
        return [x if isinstance(x, MmcapError) else next(items) for x, _ in batch]

    def __call__(
        self, photos: Iterable[Photo], boxes: Callable[[int], Item] | None = None
    ) -> Iterator[Found]:
        """Each photograph's features, or why it has none. Threads decode the next batches."""
        size = _ROWS_ON_A_CPU if devices.on_cpu() else _ROWS_ON_AN_ACCELERATOR
        size *= jax.local_device_count()
        seen = (
            (x, boxes(n) if boxes and not isinstance(x, MmcapError) else None)
            for n, x in enumerate(in_threads(self._pictures, photos, min(size, 16), 2 * size))
        )
        batches = iter(lambda: list(islice(seen, size)), [])
        done: Iterator[list[Found]] = map(self._found, batches)
        if (threads := devices.batches_at_once(most=2)) > 1:
            done = in_threads(self._found, batches, threads, ahead=threads + 1)
        yield from chain.from_iterable(done)
