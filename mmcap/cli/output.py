"""Printing that several commands share."""

import json
from typing import Any

from mmcap.base.errors import MmcapError


def print_scores(scores: dict[str, Any], as_json: bool = False, required: bool = False) -> None:
    """Print every score. If the metrics were `required` by name, a failed one is then an error."""
    causes = {key.removesuffix("_error"): scores[key] for key in scores if key.endswith("_error")}
    if as_json:
        print(json.dumps(scores))
    else:
        for key, value in scores.items():
            if key in causes:
                print(f"{key:<14} failed{'' if required else ': ' + causes[key]}")
            elif not key.endswith("_error"):
                print(
                    f"{key:<14} {value:.2f}" if isinstance(value, float) else f"{key:<14} {value}"
                )
    if causes and required:
        raise MmcapError(" ".join(f"{name} failed: {cause}" for name, cause in causes.items()))


def print_arrays(arrays: dict[str, Any], origin: dict[str, Any]) -> None:
    image, objects = arrays.get("image"), arrays.get("object_features")
    remarks = f", from {origin['extractor']}" if origin["extractor"] else ""
    remarks += ", joined by position" if origin["by_position"] else ""
    print(f"features: width {image['shape'][1]:,}{remarks}" if image else "features: none")
    if objects:
        truth = ", in ground-truth boxes" if origin["ground_truth_boxes"] else ""
        print(
            "objects: {:,} of width {:,}".format(*objects["shape"]) + remarks * (not image) + truth
        )
