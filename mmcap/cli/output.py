"""Printing that several commands share."""

import json
import re
from typing import Any

from tabulate import tabulate

from mmcap.io.errors import MmcapError


def _failures(scores: dict[str, Any]) -> dict[str, str]:
    return {key.removesuffix("_error"): scores[key] for key in scores if key.endswith("_error")}


def _raise_failures(scores: dict[str, Any]) -> None:
    if causes := _failures(scores):
        raise MmcapError(" ".join(f"{name} failed: {cause}" for name, cause in causes.items()))


def print_scores(scores: dict[str, Any], as_json: bool = False, required: bool = False) -> None:
    """Print every score. If the metrics were `required` by name, a failed one is then an error."""
    causes = _failures(scores)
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
    if required:
        _raise_failures(scores)


def print_score_rows(rows: list[dict[str, Any]], as_json: bool, required: bool) -> None:
    """Print a table with a row of scores for each epoch."""
    if as_json:
        print(json.dumps(rows))
    else:
        columns = [key for key in rows[0] if key != "signature" and not key.endswith("_error")]
        table = [[row[key] for key in columns] for row in rows]
        print(tabulate(table, columns, "plain", floatfmt=".2f", missingval="failed"))
        print(re.sub(r"\|epoch:\d+", "", rows[0]["signature"]))
    if required:
        for row in rows:
            _raise_failures(row)


def print_job(job: dict[str, Any]) -> None:
    print(f"wrote {job['rows']:,} rows to {job['out']}")
    if job["failed"]:
        raise MmcapError(f"{job['failed']:,} of the rows have an error in place of a result.")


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
