"""METEOR 1.5 and SPICE, from the Java programs in pycocoevalcap.

METEOR's jar aligns the sentences. Its counts become scores here, by the formula of Denkowski and
Lavie (2014), so that a significance test can score any mix of images without Java.
"""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Scores, Statistics, Totals, mean, per_image

_CORENLP = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
# METEOR cannot parse its own decimal points in a German locale.
_PORTABLE = ["-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]


def packaged(path: str) -> Path:
    """A file that pycocoevalcap ships."""
    spec = find_spec("pycocoevalcap")
    if spec is None or not spec.submodule_search_locations:
        raise MetricError("pycocoevalcap is missing. Install it with pip.")
    return Path(next(iter(spec.submodule_search_locations)), path)


def find_java(metric: str, variable: str = "MMCAP_JAVA") -> str:
    """The program that the environment variable names, or else `java` on the PATH."""
    name = os.environ.get(variable, "java")
    if (program := shutil.which(name)) is None:
        raise MetricError(
            f"{metric} needs Java, and {name!r} was not found. "
            f"Install a Java runtime, or set {variable} to its program."
        )
    return program


def run_java(
    java: str, arguments: Sequence[object], text: str = ""
) -> subprocess.CompletedProcess[str]:
    command = [java, *_PORTABLE, *map(str, arguments)]
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise MetricError(f"cannot start {java}: {error}") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())[:400]
        raise MetricError(f"Java exited with status {done.returncode}: {said}")
    return done


@dataclass(frozen=True)
class _Language:
    weights: dict[str, float]  # of each matching module, in the jar's order
    alpha: float
    beta: float
    gamma: float
    delta: float


_LANGUAGES = {
    "en": _Language(
        {"exact": 1, "stem": 0.6, "synonym": 0.8, "paraphrase": 0.6}, 0.85, 0.2, 0.6, 0.75
    ),
    "de": _Language({"exact": 1, "stem": 0.8, "paraphrase": 0.2}, 0.95, 1.0, 0.55, 0.55),
    "fr": _Language({"exact": 1, "stem": 0.2, "paraphrase": 0.4}, 0.9, 1.4, 0.6, 0.65),
    "cs": _Language({"exact": 1, "paraphrase": 0.4}, 0.95, 0.2, 0.6, 0.8),
    "es": _Language({"exact": 1, "stem": 0.8, "paraphrase": 0.6}, 0.65, 1.3, 0.5, 0.8),
    "ru": _Language({"exact": 1, "stem": 0.5, "paraphrase": 0.5}, 0.75, 1.4, 0.7, 0.5),
    "other": _Language({"exact": 1}, 0.75, 1.4, 0.7, 0.5),
}
# The jar's counts for a sentence. Each pair is (caption, reference); a module has a pair for
# content words and a pair for function words.
_LENGTHS, _FUNCTION_WORDS, _MODULES = slice(2), slice(2, 4), slice(4, 20)
_CHUNKS, _MATCHED, _COUNTS = 20, slice(21, 23), 23


def _language(lang: str) -> str:
    code = lang.lower().replace("_", "-").split("-")[0]
    return code if code in _LANGUAGES else "other"


def meteor_from(totals: Totals, lang: str) -> Scores:
    """(1 - gamma (chunks / matches) ** beta) P R / (alpha P + (1 - alpha) R)."""
    language = _LANGUAGES[_language(lang)]
    weights = np.pad(list(language.weights.values()), (0, 4 - len(language.weights)))
    kinds = np.array([language.delta, 1 - language.delta])
    matches = totals[..., _MODULES].reshape(*totals.shape[:-1], 4, 2, 2)
    function = totals[..., _FUNCTION_WORDS]
    lengths = kinds[0] * (totals[..., _LENGTHS] - function) + kinds[1] * function
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = np.einsum("...mks,m,k->...s", matches, weights, kinds) / lengths
        precision, recall = shares[..., 0], shares[..., 1]
        mean = precision * recall / (language.alpha * precision + (1 - language.alpha) * recall)
        fragmentation = totals[..., _CHUNKS] / totals[..., _MATCHED].mean(axis=-1)
        return 100 * np.nan_to_num(mean * (1 - language.gamma * fragmentation**language.beta))


def _check_meteor(references: ReferenceSet) -> str:
    table = references.options.paraphrases
    if table and not table.is_file():
        raise MetricError(f"the paraphrase table {table} does not exist.")
    return find_java("METEOR")


def _requests(captions: Sequence[str], references: ReferenceSet) -> str:
    """The jar's input, which has a line for each image. No token can hold a line break."""
    lines = []
    for image, caption, own in zip(references.ids, captions, references.tokens, strict=True):
        texts = [*own, references.tokenized(caption)]
        if any("|||" in text for text in texts):
            raise MetricError(
                f"METEOR separates sentences by |||, which occurs in the text of image {image}. "
                "Remove it, or use another tokenizer."
            )
        lines.append(" ||| ".join(["SCORE", *texts]) + "\n")
    return "".join(lines)


def meteor(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    java, lang = _check_meteor(references), _language(references.lang)
    table = references.options.paraphrases or packaged(f"meteor/data/paraphrase-{lang}.gz")
    modules = [m for m in _LANGUAGES[lang].weights if m != "paraphrase" or table.is_file()]
    jar = packaged("meteor/meteor-1.5.jar")
    arguments = ["-Xmx2G", "-jar", jar, "-", "-", "-stdio", "-l", lang]
    arguments += ["-lower" if lang == "other" else "-norm", "-m", " ".join(modules)]
    if "paraphrase" in modules:
        arguments += ["-a", table.resolve()]
    done = run_java(java, arguments, _requests(captions, references))
    replies = [line.split() for line in done.stdout.splitlines()]
    replies = [reply for reply in replies if len(reply) == _COUNTS and reply[0][0].isdigit()]
    if len(replies) != len(captions):
        said = " ".join(done.stderr.split())[:400]
        raise MetricError(f"METEOR answered for {len(replies)} of {len(captions)} images. {said}")
    rows = np.array(replies, float)
    # A sentence that matches whole, in one piece, counts as not fragmented at all.
    whole = (rows[:, _MATCHED] == rows[:, _LENGTHS]).all(axis=1) & (rows[:, _CHUNKS] == 1)
    rows[whole, _CHUNKS] = 0
    label = "+".join(modules) + ("" if "paraphrase" in modules else ",no-paraphrases")
    return Statistics(rows, f"meteor:1.5,{lang},{label}")


METEOR = Metric(
    name="meteor", statistics=meteor, reduce=meteor_from, higher_is_better=True, check=_check_meteor
)


def _check_spice(references: ReferenceSet) -> tuple[str, list[Path]]:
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
    """SPICE, from the user's own CoreNLP jars. Nothing is downloaded."""
    java, jars = _check_spice(references)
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


SPICE = Metric(
    name="spice", statistics=spice, reduce=mean, higher_is_better=True, check=_check_spice
)
