"""Running a manual's shell and Python examples in turn, on a few real images.

To be quick, each command that trains gets further arguments, for tiny models and one epoch.
"""

import gzip
import json
import re
import shlex
import shutil
from string import Template

import numpy as np
from formats import write, write_csv
from helpers import as_arguments, invoke

SIZES = {"train": 16, "val": 6, "test": 6}
BRIEF = {
    "train.max_epochs": 1,
    "train.batch_size": 16,
    "train.buckets": [[8, 15]],
    "train.loader": "plain",
}
SMALL = {"model.hidden": 8, "data.min_count": 1, "decode.max_length": 8}
BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.DOTALL)
# These have tests of their own. Of the last four, only the functions they call are tested.
ELSEWHERE = re.compile(
    r"(PYTHON=\S+ )?scripts/(demo|test|benchmark|compile|check-gpu|ship|agreement|everyday|expert)"
    r"|MMCAP_COORDINATOR=|python examples/"
)


def _cut_multi8k(real, folder):
    """The first images of each split, which are returned."""
    for path in (real / "multi8k").glob("task*/*/*"):
        text = (
            gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        ).decode()
        lines = text.split("\n")[: SIZES[re.match("[a-z]+", path.name)[0]]]
        write(folder / str(path.relative_to(real)).removesuffix(".gz"), lines)
    shutil.copytree(folder / "multi8k", folder / "multi30k")
    lists = folder / "multi8k/task1/image_splits"
    return {split: (lists / f"{split}.txt").read_text().split() for split in SIZES}


def make_home(real, folder):
    """Fill a folder with the files that the examples name."""
    flickr = real / "flickr8k"
    splits = _cut_multi8k(real, folder)
    names = [name for own in splits.values() for name in own]
    lines = [
        x
        for x in (flickr / "Flickr8k.token.txt").read_text().splitlines()
        if x.split("#")[0] in names
    ]
    write(folder / "flickr8k/Flickr8k.token.txt", lines)
    for split, own in splits.items():
        write(folder / f"flickr8k/Flickr_8k.{split.replace('val', 'dev')}Images.txt", own)
    (folder / "flickr8k/features").symlink_to(flickr / "features")
    (folder / "flickr8k/images").mkdir()
    for name in names:
        shutil.copy(flickr / "images" / name, folder / "flickr8k/images")
    for name, path in {"features.npy": "dinov2-small.npy", "images.txt": "images.txt"}.items():
        (folder / name).symlink_to(flickr / "features" / path)
    (folder / "detections.json").symlink_to(flickr / "features/detections.json")
    pairs = [(line.split("#")[0], line.split("\t")[1]) for line in lines]
    few = {name: split for split, own in splits.items() for name in own[:2]}
    rows = [(name, text, few[name]) for name, text in pairs if name in few]
    write_csv(folder / "captions.csv", [("image", "caption", "split"), *rows])
    write_csv(folder / "references.csv", [("image", "caption"), *(row[:2] for row in rows)])
    (folder / "photos").mkdir()
    for name in few:
        shutil.copy(flickr / "images" / name, folder / "photos")
    shutil.copy(flickr / "images" / names[0], folder / "photo.jpg")
    entries = [{"image_id": name, "caption": text} for name, text in pairs]
    write(folder / "captions_val2014.json", {"annotations": entries})
    write(folder / "results.json", entries[::5])
    write(folder / "other.json", [one | {"caption": "A dog."} for one in entries[::5]])
    shutil.copy(folder / "multi8k/task1/raw/val.en", folder / "sentences.txt")
    for name, number in (("output", 1), ("first", 2), ("second", 3)):
        shutil.copy(folder / f"multi8k/task2/raw/val.{number}.de", folder / f"{name}.de")
    image = {"filename": "a.jpg", "cocoid": 7, "split": "train", "sentences": [{"raw": "A dog."}]}
    write(folder / "dataset_coco.json", {"images": [image, image | {"cocoid": 8, "split": "val"}]})
    for name, shape in (("cocobu_fc", 4), ("cocobu_att", (3, 4))):
        (folder / name).mkdir()
        for number in (7, 8):
            np.save(folder / name / f"{number}.npy", np.random.default_rng(number).random(shape))
    return folder


def _shrinking(words, seeds):
    """A model that starts from a shipped one keeps its size."""
    if words[1] not in ("train", "ablate"):
        return []
    keys = dict(BRIEF)
    if not ("--init" in words and words[words.index("--init") + 1] in ("captioner", "everyday")):
        keys |= SMALL | ({"model.layers": 1} if "translator" in words[2] else {})
    if any(word.startswith("train.keep_epochs=") for word in words):
        keys["train.max_epochs"] = 2
    return [*as_arguments(keys), *(["--seeds", seeds] if words[1] == "ablate" and seeds else [])]


def _run_shell(block, seeds):
    variables = {}
    for line in block.splitlines():
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        elif words and not ELSEWHERE.match(line):
            assert words[0] == "mmcap", f"no test runs {line}"
            printed = invoke(*words[1:], *_shrinking(words, seeds))
            assert json.loads(printed) if "--json" in words else printed, line


def run_examples(page, text, home):
    """Run them in the current folder. Outside the tutorial, a study trains only one seed."""
    names = {}
    for language, block in BLOCK.findall(text):
        if language == "sh":
            _run_shell(block, None if page == "docs/tutorial.md" else "0")
        elif language == "python":
            exec(block, names)
        elif named := re.match(r"# (\S+\.yaml)\n", block):
            write(home / named[1], block)
