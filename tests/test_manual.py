"""Every shell and Python example of the README and the docs, run in turn on a few real images.

To be quick, training gets tiny models and one epoch, and ROUGE-L stands in for METEOR. Outside the
tutorial, a study checks its whole grid but trains only its first run.
"""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from string import Template

import numpy as np
import pytest
from formats import write, write_csv
from helpers import ROOT, invoke

import mmcap
from mmcap.config.decoding import flag, option_fields
from mmcap.config.effects import flatten
from mmcap.config.loading import load_config, shipped_names
from mmcap.experiments.study import grid, load_study
from mmcap.metrics.registry import METRICS

FIRST = ["README.md", "docs/results.md", "docs/decoding.md"]  # which make what the others use
OTHERS = {*ROOT.glob("docs/*.md"), *ROOT.glob("checkpoints/**/*.md")}
PAGES = list(dict.fromkeys([*FIRST, *sorted(str(path.relative_to(ROOT)) for path in OTHERS)]))
SIZES = {"train": 16, "val": 6, "test": 6}
BRIEF = {
    "train.max_epochs": 1,
    "train.batch_size": 16,
    "train.buckets": [[8, 15]],
    "train.loader": "plain",
}
SMALL = {"model.hidden": 8, "data.min_count": 1, "decode.max_length": 8}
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


@pytest.fixture(scope="module")
def home(real, tmp_path_factory):
    """A folder with the files that the examples name."""
    folder, flickr = tmp_path_factory.mktemp("manual"), real / "flickr8k"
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
            np.save(folder / name / f"{number}.npy", np.ones(shape))
    return folder


def _shrunk(function, config, data, out, overrides=(), **options):
    """A model that starts from a shipped one keeps its size."""
    given = overrides if isinstance(overrides, dict) else dict(x.split("=") for x in overrides)
    small = {} if str(options.get("init")) in ("captioner", "everyday") else SMALL
    if "translator" in str(config) and small:
        small = small | {"model.layers": 1}
    epochs = {"train.max_epochs": 2} if "train.keep_epochs" in given else {}
    return function(config, data, out, given | BRIEF | small | epochs, **options)


def _run_shell(block):
    variables = {}
    for line in block.splitlines():
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        elif words and not ELSEWHERE.match(line):
            assert words[0] == "mmcap", f"no test runs {line}"
            printed = invoke(*words[1:])
            assert json.loads(printed) if "--json" in words else printed, line


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_the_links_lead_somewhere(page, home, monkeypatch):
    text = (ROOT / page).read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
    monkeypatch.chdir(home)
    monkeypatch.setitem(METRICS, "meteor", METRICS["rouge_l"])
    if page != "docs/tutorial.md":
        monkeypatch.setattr("mmcap.experiments.ablate.grid", lambda *given: grid(*given)[:1])
        monkeypatch.setattr(
            "mmcap.experiments.ablate.load_study",
            lambda *given: replace(load_study(*given), baselines=()),
        )
    for name in ("train", "ablate"):
        monkeypatch.setattr(mmcap, name, partial(_shrunk, getattr(mmcap, name)), raising=False)
    for language, block in re.findall(r"```(sh|python|yaml)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            _run_shell(block)
        elif language == "python":
            exec(block, {})
        elif named := re.match(r"# (\S+\.yaml)\n", block):
            write(home / named[1], block)


def test_the_api_page_is_up_to_date():
    """Another process writes it, since this one wraps functions in checks of their shapes."""
    page = subprocess.check_output([sys.executable, ROOT / "scripts/api-page"], text=True)
    assert (ROOT / "docs/api.md").read_text() == page, "run scripts/api-page > docs/api.md"


def test_the_manual_names_every_config_key_and_decoding_option():
    keys = {
        key
        for name in shipped_names()
        if "studies" not in name
        for key in flatten(load_config(name))
    }
    configs, decoding = ((ROOT / "docs" / x).read_text() for x in ("config.md", "decoding.md"))
    assert [key for key in sorted(keys) if f"`{key}`" not in configs] == []
    assert [one.name for one in option_fields() if f"`{flag(one.name)}" not in decoding] == []
