"""SPICE, from the jar in pycocoevalcap and the user's own CoreNLP jars. Nothing is downloaded."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mmcap.metrics.java import find_java, packaged, run_java
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Statistics, mean, per_image

_CORENLP = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def check(references: ReferenceSet) -> tuple[str, list[Path]]:
    """Find a Java that SPICE runs on, and its class path."""
    if not references.lang.lower().startswith("en"):
        raise MetricError(f"SPICE scores English only, and these captions are {references.lang!r}.")
    folder = Path(os.environ.get("MMCAP_CORENLP") or packaged("spice/lib"))
    if missing := [name for name in _CORENLP if not (folder / name).is_file()]:
        raise MetricError(
            f"SPICE needs {' and '.join(missing)}. Set MMCAP_CORENLP to the folder that holds them."
        )
    java = find_java("SPICE", "MMCAP_SPICE_JAVA")
    version = re.search(r'version "(?:1\.)?(\d+)', run_java(java, ["-version"]).stderr)
    if version is None or not 8 <= int(version[1]) <= 14:
        raise MetricError(
            f"SPICE runs on Java 8 to 14, and {java} is {version[1] if version else 'unknown'}. "
            "Set MMCAP_SPICE_JAVA to an older one."
        )
    return java, [packaged("spice/spice-1.0.jar"), *(folder / name for name in _CORENLP)]


def spice(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    java, jars = check(references)
    images = [
        {"image_id": number, "test": references.tokenized(caption), "refs": own}
        for number, (caption, own) in enumerate(zip(captions, references.tokens, strict=True))
    ]
    with TemporaryDirectory() as folder:
        given, found = Path(folder, "in.json"), Path(folder, "out.json")
        given.write_text(json.dumps(images))
        program = ["-Xmx8G", "-cp", os.pathsep.join(map(str, jars)), "edu.anu.spice.SpiceScorer"]
        run_java(java, [*program, given, "-out", found, "-silent"])
        try:
            results = json.loads(found.read_bytes())
            scores = {
                int(image["image_id"]): float(image["scores"]["All"]["f"]) for image in results
            }
            return per_image([scores[number] for number in range(len(images))], "spice:1.0")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MetricError(f"SPICE did not score every image: {error!r}") from error


SPICE = Metric(name="spice", statistics=spice, reduce=mean, higher_is_better=True, check=check)
