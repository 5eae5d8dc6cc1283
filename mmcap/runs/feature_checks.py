"""Checks that a run is given features like those that it was trained on."""

from collections.abc import Mapping

import numpy as np

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.data.profile import look_unrelated, profile
from mmcap.data.recipe import Recipe
from mmcap.data.store import Split
from mmcap.runs.run import Run

_SCALE_RATIO = 2


def feature_widths(inputs: frozenset[str], arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The widths of the features that a model reads. Objects can stand in for the image."""
    objects = arrays.get("object_features")
    found = {"image": arrays.get("image", objects), "objects": objects}
    widths = {}
    for name in sorted(inputs & found.keys()):
        if (array := found[name]) is None:
            raise MmcapError(
                f"this model reads the {name}, and the data set has no such features. "
                f"Prepare it with --{'features' if name == 'image' else name}."
            )
        widths[name] = array.shape[1]
    return widths


def _compare_statistics(run: Run, split: Split, inputs: frozenset[str]) -> None:
    for name, known in run.metadata.profiles.items():
        if name not in inputs:
            continue
        given, these = profile(split, name), f"the {name} features of {split.data.path}"
        if not given.rows:
            continue
        if not known.size / _SCALE_RATIO <= given.size <= known.size * _SCALE_RATIO:
            warn(
                f"{these} have a root mean square of {given.size:.3g}, and {run.path} was trained "
                f"on {known.size:.3g}. Were they scaled differently? Expect poor captions."
            )
        elif look_unrelated(known, given):
            warn(
                f"{these} do not resemble those that {run.path} was trained on. Are they from "
                "another extractor? Expect unrelated captions."
            )


def check_features(run: Run, split: Split, inputs: frozenset[str]) -> None:
    """Refuse another width or named extractor. Warn if the numbers look different."""
    widths = feature_widths(inputs, split.arrays)
    for name, width in widths.items():
        if width != run.widths[name]:
            raise MmcapError(
                f"{run.path} was trained on {name} features of width {run.widths[name]}, and "
                f"these have width {width}. Use features from the same extractor."
            )
    had_images = ["shape of image" in one.summary for one in run.metadata.sets]
    if "image" in inputs and "image" not in split.arrays and all(had_images):
        warn(
            f"{run.path} was trained on image vectors, and {split.data.path} has only objects, "
            "whose mean stands in. Expect worse captions, or prepare it with --features."
        )
    if "image" in inputs and run.metadata.image_is_mean and "object_features" not in split.arrays:
        warn(
            f"{run.path} was trained on the mean of each image's objects, but gets image vectors "
            f"from {split.data.path}. Unless those are such means, expect poor captions."
        )
    origin = split.data.origin
    ours, theirs, recipe = (
        run.extractor,
        origin.extractor,
        origin.recipe or Recipe.named(origin.extractor),
    )
    if run.recipe and recipe:
        differ = not run.recipe.matches(recipe, "objects" in inputs)
    else:
        differ = bool(ours and theirs and ours.casefold() != theirs.casefold())
    if widths and differ:
        otherwise = " with other weights or sizes" if ours == theirs else ""
        raise MmcapError(
            f"{run.path} was trained on features from {ours}, and those of {split.data.path} "
            f"are from {theirs}{otherwise}. Use features from the same extractor."
        )
    if split.data.fingerprint != run.fingerprint and not (run.recipe and origin.recipe):
        _compare_statistics(run, split, inputs)
