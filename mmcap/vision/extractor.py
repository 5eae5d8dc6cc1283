"""Photographs to an image vector and objects, by a recipe."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Array, UInt8
from PIL import Image

from mmcap.data.maps import pool
from mmcap.data.rows import Item
from mmcap.data.store import Colours, Filter, Recipe
from mmcap.data.stream import in_threads
from mmcap.distributed import devices
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import read_json
from mmcap.io.validation import validate
from mmcap.kernels.matmul import matmul_precision
from mmcap.vision import detr, dinov2, resnet, siglip, smolvlm, vgg
from mmcap.vision.photos import Photo, load
from mmcap.vision.published import Published

Found = Item | MmcapError  # "image", and with objects their features, boxes, scores and labels
Pictures = list[np.ndarray]  # what the backbone sees, and what any detector sees
Seen = tuple[Pictures | MmcapError, Item | None]  # with any boxes that the user gives

_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 4, 64
_DETAIL = 3  # a JPEG is decoded to at least this many times the size that it is resized to
_PREPROCESSOR = "preprocessor_config.json"
_IMAGENET: Colours = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_HALVES: Colours = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_BACKBONES = {"dinov2": dinov2, "resnet": resnet, "siglip": siglip, "vgg16": vgg}
KINDS = {"backbone": _BACKBONES | {smolvlm.KIND: smolvlm}, "detector": {"detr": detr}}


def _supported(name: str, role: str) -> Published:
    if (published := Published(name, role)).kind not in KINDS[role]:
        raise MmcapError(
            f"{name} is of the type {published.kind:.40}, and a {role} is one of: "
            f"{some(KINDS[role])}."
        )
    return published


def _usual_colours(published: Published) -> Colours:
    return _HALVES if published.kind in ("siglip", smolvlm.KIND) else _IMAGENET


def _preprocessor(published: Published) -> dict[str, Any]:
    """The settings of transformers' image processor. timm's VGG-16 and some folders have none."""
    if published.kind == "vgg16":
        return {}
    if published.is_folder and not Path(published.name, _PREPROCESSOR).is_file():
        return {}
    path = published.file(_PREPROCESSOR)
    return validate(dict[str, Any], read_json(path), path)


def _colours(settings: dict[str, Any], usual: Colours) -> Any:
    """The mean and the deviation, restated for values from 0 to 1 if they are on another scale."""
    mean, deviation = settings.get("image_mean", usual[0]), settings.get("image_std", usual[1])
    if not settings.get("do_normalize", True):
        mean, deviation = 0, 1
    white = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 1)
    return tuple(tuple((np.full(3, x) / white).round(9).tolist()) for x in (mean, deviation))


def _resizing(settings: dict[str, Any]) -> dict[str, Any]:
    """A recipe's `size` and `crop_from`. A size is a number, or has a shortest edge or a height."""

    def side(size: Any) -> Any:
        return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size

    size = side(settings["size"])
    if settings.get("do_center_crop"):
        crop = side(settings["crop_size"])
        return {"size": crop, "crop_from": max(size, crop)}
    if settings.get("crop_pct") and size < 384:  # as transformers prepares a ResNet's pictures
        return {"size": size, "crop_from": int(size / settings["crop_pct"])}
    return {"size": size}


def published_recipe(
    backbone: str, detector: str | None = None, size: int | None = None, whole: bool = False
) -> Recipe:
    """The recipe that treats photographs as the networks' publishers did. It fetches no weights.

    With a detector, a `size` or `whole`, the photograph is not cropped.
    """
    published = _supported(backbone, "backbone")
    settings, own, colours = _preprocessor(published), {}, {}
    if published.kind == smolvlm.KIND and (detector or whole):
        raise MmcapError(f"{backbone} gives tokens for a whole photograph, and so no objects.")
    with published.blamed():
        if published.kind == smolvlm.KIND:
            own = {"size": settings["max_image_size"]["longest_edge"]}
        elif "size" in settings:
            own = _resizing(settings)
        elif published.kind == "siglip":
            own = {"size": siglip.image_size(published)}
        if detector or size or whole:
            own = {"size": size or own.get("size", 224)}
        own["resample"] = get_args(Filter)[settings.get("resample", Image.Resampling.BICUBIC)]
    for network in [published, _supported(detector, "detector")] if detector else [published]:
        with network.blamed():
            found = _colours(_preprocessor(network), usual := _usual_colours(network))
        if found != usual:
            colours[network.role] = found
    names = {"backbone": backbone, "detector": detector}
    return validate(Recipe, names | own | {"colours": colours}, backbone)


def check_digest(recipe: Recipe, published: Published) -> None:
    if recipe.digests.get(role := published.role, published.digest) != published.digest:
        raise MmcapError(
            f"the weights in {published.name} are not those of the {role} that the model was "
            f"trained with, {getattr(recipe, role)}. Pass those with --{role} FOLDER."
        )


def apply(
    module: nn.Module,
    params: Any,
    pictures: UInt8[Array, "batch height width 3"],
    colours: Colours = _IMAGENET,
) -> Any:
    mean, deviation = np.array(colours, np.float32).reshape(2, 1, 1, 1, 3)
    # An accelerator would round the matmuls, and features would differ between machines.
    with matmul_precision("float32"):
        return module.apply({"params": params}, (pictures / 255 - mean) / deviation)


@cache
def _compiled(module: nn.Module, colours: Colours, vector_only: bool) -> Callable[[Any, Any], Any]:
    if vector_only:
        return devices.map_rows(lambda params, x: (apply(module, params, x, colours)[0], None))
    return devices.map_rows(partial(apply, module, colours=colours))


def on_devices(params: Any) -> Any:
    def stored(x: np.ndarray) -> np.ndarray:
        return x if x.dtype == np.uint16 else np.asarray(x, np.float32)  # the first are `compact`

    return devices.replicate(jax.tree.map(stored, params))


class Network:
    """A backbone or a detector, loaded and compiled for all devices."""

    def __init__(self, role: str, name: str, size: int, colours: Colours | None = None) -> None:
        self.published = _supported(name, role)
        with self.published.blamed():
            self._module, params = KINDS[role][self.published.kind].build(self.published, size)
        self._params, self._colours = on_devices(params), colours or _usual_colours(self.published)

    def __call__(
        self, pictures: UInt8[np.ndarray, "batch height width 3"], vector_only: bool = False
    ) -> Any:
        """With `vector_only`, a backbone gives None in place of its map."""
        with self.published.blamed():
            return _compiled(self._module, self._colours, vector_only)(self._params, pictures)


def _filter(recipe: Recipe) -> Image.Resampling:
    return Image.Resampling[recipe.resample.upper()]


def _square(picture: Image.Image, recipe: Recipe) -> Image.Image:
    size, resample = recipe.size, _filter(recipe)
    if recipe.crop_from is None:
        return picture.resize((size, size), resample)
    width, height = (int(recipe.crop_from * side / min(picture.size)) for side in picture.size)
    left, top = (width - size) // 2, (height - size) // 2
    # Only the centre is resized, since a thin strip would otherwise grow without bound.
    corners = np.array([left, top, left + size, top + size]) * (picture.size * 2)
    return picture.resize((size, size), resample, tuple(corners / ((width, height) * 2)))


class Extractor:
    """`backbone` and `detector` name other places for the recipe's weights."""

    def __init__(
        self, recipe: Recipe, backbone: str | None = None, detector: str | None = None
    ) -> None:
        wanted = {"backbone": (backbone or recipe.backbone, recipe.size)}
        if recipe.detector is not None:
            wanted["detector"] = (detector or recipe.detector, recipe.detector_size)
        self._networks, names, digests = {}, {}, {}
        for role, (name, size) in wanted.items():
            self._networks[role] = network = Network(role, name, size, recipe.colours.get(role))
            check_digest(recipe, network.published)
            names[role], digests[role] = network.published.name, network.published.digest
        self._longest_side: int | None = None
        self._dtype: type = np.float16
        if (published := self._networks["backbone"].published).kind == smolvlm.KIND:
            with published.blamed():
                self._longest_side = _preprocessor(published)["size"]["longest_edge"]
            self._dtype = np.float32  # float16 would move the logits by 0.005
        found = self._networks.get("detector")
        self.labels: Mapping[str, str] = found.published.config.get("id2label", {}) if found else {}
        self.recipe = replace(
            recipe, backbone=names["backbone"], detector=names.get("detector"), digests=digests
        )

    def _pictures(self, photo: Photo) -> Pictures | MmcapError:
        """The detector sees the squashed picture enlarged, so both see the same detail."""
        try:
            picture = load(photo, self._longest_side or _DETAIL * self.recipe.size)
        except MmcapError as error:
            return error
        if self._longest_side:
            picture = smolvlm.scaled(picture, self._longest_side, _filter(self.recipe))
        pictures = [_square(picture, self.recipe)]
        if "detector" in self._networks:
            side = self.recipe.detector_size
            pictures.append(pictures[0].resize((side, side), Image.Resampling.BICUBIC))
        return list(map(np.asarray, pictures))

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
            items.append({"image": vectors[row].astype(self._dtype), **objects})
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
