"""The commands that read photographs and plain text."""

import json as json_module
import sys
from pathlib import Path
from typing import Any

import mmcap
from mmcap.cli import options as shared
from mmcap.cli.options import REQUIRED, argument, option, switch, takes
from mmcap.cli.output import print_job, print_scores
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import decode, split_lines

_MODEL = "A run or a shipped name. Repeat it for an ensemble."
_BACKBONES = "dinov2, siglip, resnet-50, resnet-101, vgg16, smolvlm, a hub's name or a folder."


@takes(
    photos=argument(list[Path], "Photographs, or folders.", metavar="PHOTO..."),
    model=option(
        list[str], f"{_MODEL} Default: smolvlm-coco, or a smaller one if only that can do the job."
    ),
    prompt=option(str, "An instruction or a question, for SmolVLM."),
    lang=option(str, "The language to write. The default models write en, de and fr."),
    translator=option(str, "A model that translates the English captions into --lang."),
    source=option(str, "A text to translate, with the photograph."),
    match=switch("--match", "Also give each caption's match with its photograph."),
    pictures=option(Path, "Draw each word's box, into this folder."),
    backbone=option(str, "A folder with the backbone's weights."),
    detector=option(str, "A folder with the detector's weights."),
    base=shared.BASE,
    out=option(Path, "A .jsonl, .json, .csv or .tsv file, which a rerun updates."),
    sidecars=switch("--sidecars", "Write each caption into a .txt file beside its photograph."),
    shard=shared.SHARD,
    checkpoint=shared.CHECKPOINT,
    overwrite=shared.OVERWRITE,
    json=shared.JSON,
    **shared.decoding("attention", "mean_logprob"),
)
def caption(photos: list[Path], json: bool, **given: Any) -> None:
    """Describe photographs."""
    results = mmcap.caption(photos, **given)
    if isinstance(results, dict):
        print_job(results)
        return
    done = [result for result in results if "caption" in result]
    if json:
        print(json_module.dumps(done))
    else:
        for result in done:
            name = "" if len(results) == 1 and photos[0].is_file() else f"{result['image']}\t"
            for one in result.get("n_best", [result]):
                numbers = [f"{one[key]:.2f}" for key in ("score", "siglip_cosine") if key in one]
                print(name + "\t".join([one["caption"], *numbers]))
    if errors := [result["error"] for result in results if "error" in result]:
        raise MmcapError("\n       ".join(errors))


def _readable(file: Path, encoding: str | None) -> Path | list[str]:
    if str(file) != "-":
        return file
    text = decode(sys.stdin.buffer.read(), "the standard input", encoding)
    return split_lines(text, Path("the standard input"))


@takes(
    file=argument(Path, "A text file, or - for standard input."),
    model=option(list[str], _MODEL, ["t5-multi30k"]),
    base=shared.BASE,
    lang=shared.LANG,
    out=option(Path, "A text file, or a resumable .jsonl, .json, .csv or .tsv."),
    encoding=shared.ENCODING,
    checkpoint=shared.CHECKPOINT,
    overwrite=shared.OVERWRITE,
    **shared.decoding("output"),
)
def translate(file: Path, out: Path | None, **given: Any) -> None:
    """Translate plain text, a line in and a line out."""
    found = mmcap.translate(_readable(file, given["encoding"]), out, **given)
    if out is None:
        for line in found:
            print(line)


@takes(
    photos=argument(Path, "A folder of photographs, or tar or Parquet files that hold them."),
    out=option(Path, "The folder to write. An unfinished one is resumed.", REQUIRED),
    backbone=option(str, _BACKBONES, "facebook/dinov2-small"),
    detector=option(str, "Find objects too: detr, a name on the hub, or a folder."),
    boxes=option(Path, "Take the objects' boxes from COCO JSON."),
    threshold=option(float, "Keep objects that score above this.", 0.5),
    max_objects=option(int, "Keep at most this many objects.", 7, min=1),
    size=option(int, "Squash whole photographs to a square with this side, uncropped."),
    detector_size=option(int, "The side of the detector's square.", 320),
    encoding=option(str, "The encoding of --boxes, if it is not Unicode."),
    shard=shared.SHARD,
    overwrite=shared.OVERWRITE,
)
def extract(out: Path, **given: Any) -> None:
    """Turn photographs into features for `mmcap prepare`."""
    done = mmcap.extract(out=out, **given)
    objects = f" and {done['objects']:,} objects" if given["detector"] or given["boxes"] else ""
    print(f"wrote {done['images']:,} images{objects} to {out}")
    if done["waiting"]:
        print(
            f"other shards have {done['waiting']:,} photographs left; the last one joins them all"
        )
    if done["failed"]:
        raise MmcapError(
            f"left out {some(done['failed'])}. Repair or remove them, and run the same command."
        )


@takes(
    captions=argument(Path, "A data set, or a .txt file with an English caption on each line."),
    out=option(Path, "The data set to write. An interrupted one is resumed.", REQUIRED),
    pairs=option(Path, "Learn how captions relate to photographs from this data set."),
    backbone=shared.SIGLIP,
    encoding=shared.ENCODING,
)
def embed(out: Path, **given: Any) -> None:
    """Make a data set to train a captioner on, from captions without photographs."""
    manifest = mmcap.embed(out=out, **given)
    sizes = ", ".join("{name} {images:,}".format(**split) for split in manifest["splits"])
    print(f"wrote {out}, with a vector for each image: {sizes}")


@takes(
    results=argument(Path, "Captions with image ids: JSON, JSON Lines or CSV."),
    images=option(Path, "The folder of photographs, or a data set with SigLIP features.", REQUIRED),
    backbone=shared.SIGLIP,
    **shared.READING_TEXT,
    **shared.RESULTS_COLUMNS,
    intervals=shared.INTERVALS,
    per_image=shared.PER_IMAGE,
    overwrite=shared.OVERWRITE,
    json=shared.JSON,
)
def match(json: bool, **given: Any) -> None:
    """Score captions by how well they match their photographs, without references."""
    scores = mmcap.match(**given)
    print_scores(scores, json)
