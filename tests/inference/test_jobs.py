"""The resumable job behind `extract`, `caption --out` and `translate --out`."""

import csv
import json
import os
import shutil
import zlib

import networks
import numpy as np
import pytest
import yaml
from helpers import ROOT, TINY, invoke
from numpy.testing import assert_allclose
from PIL import Image

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Recipe

FROZEN = ROOT / "tests/frozen"
TRANSLATOR = FROZEN / "v2/packed"
EXPECTED = json.loads((FROZEN / "v2/expected.json").read_text())


def paint(path, colour):
    """All these files have one size and one date."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(path, "BMP")
    os.utime(path, (0, 0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("walls"), ["image,split,caption"]
    networks.dinov2(root / "backbone")
    for number, colour in enumerate(["red", "green", "blue"] * 8):
        paint(root / f"photos/{number}.bmp", colour)
        with Image.open(root / f"photos/{number}.bmp") as picture:
            picture.putpixel((0, 0), (number, 0, 0))  # no two are the same
            picture.save(picture.filename)
        rows.append(f"{number}.bmp,{'train' if number < 18 else 'val'},a {colour} wall")
    (root / "captions.csv").write_text("\n".join(rows))
    mmcap.extract(root / "photos", root / "features", backbone=root / "backbone")
    mmcap.prepare("table", root / "captions.csv", root / "data", features=root / "features")
    keys = {"train.batch_size": 6, "train.max_epochs": 15, "train.select": "perplexity"}
    keys |= {"model.image": "every", "model.dropout": 0, "data.min_count": 1}
    mmcap.train("elliott/mlm", root / "data", root / "run", TINY | keys)
    return root / "run"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("\n".join(EXPECTED["sources"]))
    return tmp_path


def rows_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return json.loads(text)
    if path.suffix == ".jsonl":
        return list(map(json.loads, text.splitlines()))
    return list(csv.DictReader(text.splitlines(), delimiter="\t" if path.suffix == ".tsv" else ","))


def colours(path):
    return {row["image"]: (row.get("caption") or "no none").split()[1] for row in rows_of(path)}


def translate(out, *options, model=TRANSLATOR):
    return invoke("translate", "in.txt", "--model", model, "--out", out, *options)


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_a_rerun_captions_just_the_new_changed_and_failed_photographs(run, here, capsys, name):
    for letter in "abcd":
        paint(here / f"p/{letter}", "red")
    (here / "p/e.png").write_bytes(b"junk")
    with pytest.raises(MmcapError, match="1 of the rows"):
        invoke("caption", "p", "--model", run, "--out", name)
    paint(here / "p/b", "blue")
    (here / "p/c").unlink()
    paint(here / "p/e.png", "green")
    paint(here / "p/0", "blue")
    assert mmcap.caption("p", model=run, out=name)["failed"] == 0
    assert "already has 2 rows of 5" in capsys.readouterr().err
    expected = {"p/0": "blue", "p/a": "red", "p/b": "blue", "p/d": "red", "p/e.png": "green"}
    assert list(colours(here / name).items()) == list(expected.items())


def test_another_folders_photograph_never_inherits_a_caption(run, here, monkeypatch):
    for colour in ("red", "blue"):
        paint(here / colour / "p/a.bmp", colour)
    for colour in ("red", "blue"):
        monkeypatch.chdir(here / colour)
        invoke("caption", "p", "--model", run, "--out", here / "out.jsonl")
        assert colours(here / "out.jsonl") == {"p/a.bmp": colour}
    with pytest.raises(MmcapError, match=r"captions of p/a\.bmp, which this command leaves out"):
        invoke("caption", here / "red/p", "--model", run, "--out", here / "out.jsonl")
    assert colours(here / "out.jsonl") == {"p/a.bmp": "blue"}


def test_each_suffix_gets_its_own_format(here):
    for name in ("out.jsonl", "out.json", "out.csv", "out.tsv", "out.de"):
        translate(name)
    assert rows_of(here / "out.json") == rows_of(here / "out.jsonl")
    assert rows_of(here / "out.tsv") == rows_of(here / "out.csv")
    for name in ("out.json", "out.csv"):
        assert [row["translation"] for row in rows_of(here / name)] == EXPECTED["translations"]
    assert (here / "out.de").read_text().splitlines() == EXPECTED["translations"]
    with pytest.raises(MmcapError, match=r"\.xlsx"):
        translate("out.xlsx")


def interrupt(monkeypatch, out, model=TRANSLATOR, after=1):
    """Leave a translation that was killed after some lines."""
    describe = mmcap.Model.describe

    def dying(self, **options):
        if options["positions"][0] >= after:
            raise KeyboardInterrupt
        return describe(self, **options)

    with monkeypatch.context() as patch:
        patch.setattr("mmcap.inference.translate._CHUNK", 1)
        patch.setattr(mmcap.Model, "describe", dying)
        with pytest.raises(KeyboardInterrupt):
            mmcap.translate("in.txt", out, model=model)


@pytest.mark.parametrize("done", [0, 1, "version 1"])
def test_a_stale_record_never_lets_another_file_be_replaced(here, monkeypatch, done):
    if done == "version 1":
        record = json.loads((FROZEN / "v1/batch_job/.out.jsonl.progress.json").read_text())
        record |= {"rows": 0, "size": 0, "checksum": 0}
        (here / ".out.jsonl.progress.json").write_text(json.dumps(record))
    else:
        interrupt(monkeypatch, "out.jsonl", after=done)
    (here / "out.jsonl").write_text("mine")
    with pytest.raises(MmcapError, match=r"has changed.*--overwrite"):
        translate("out.jsonl")
    assert (here / "out.jsonl").read_text() == "mine"


@pytest.mark.parametrize("record", [".out.jsonl.job/results/job.json", ".out.jsonl.progress.json"])
def test_a_damaged_record_yields_to_overwrite(here, record):
    translate("out.jsonl")
    before = (here / "out.jsonl").read_bytes()
    (here / record).write_bytes(b'{"form\xff')
    with pytest.raises(MmcapError, match="--overwrite"):
        translate("out.jsonl")
    translate("out.jsonl", "--overwrite")
    translate("out.jsonl")
    assert (here / "out.jsonl").read_bytes() == before


def test_a_resumed_job_never_mixes_two_searches(here, monkeypatch):
    model = shutil.copytree(TRANSLATOR, here / "model")
    interrupt(monkeypatch, "out.json", model)
    assert len(rows_of(here / "out.json")) == 1
    config = yaml.safe_load((model / "config.yaml").read_text())
    beam = config["decode"]["beam"]
    config["decode"]["beam"] += 1
    (model / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        translate("out.json", model=model)
    translate("out.json", "--beam", beam, "--batch-size", 2, model=model)
    assert [row["translation"] for row in rows_of(here / "out.json")] == EXPECTED["translations"]


def test_a_version_1_job_is_not_continued_by_another_search(here):
    shutil.copytree(FROZEN / "v1/batch_job", here, dirs_exist_ok=True)
    before = (here / "out.jsonl").read_bytes()
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        translate("out.jsonl", "--max-length", 3)
    assert (here / "out.jsonl").read_bytes() == before


def test_a_version_1_table_keeps_the_captions_of_unchanged_photographs(run, here):
    for letter in "abc":
        paint(here / f"p/{letter}", "red")
    done = (
        b"image,lang,caption,mean_logprob,error\np/a,en,a red wall,-9.0,\np/b,en,a red wall,-9.0,\n"
    )
    (here / "out.csv").write_bytes(done + b"p/c,e")
    record = json.loads((FROZEN / "v1/batch_job/.out.jsonl.progress.json").read_text())
    record |= {"size": len(done), "checksum": zlib.crc32(done)}
    (path := here / ".out.csv.progress.json").write_text(json.dumps(record))
    while (here / "p/b").stat().st_ctime_ns <= path.stat().st_mtime_ns:
        paint(here / "p/b", "blue")
    invoke("caption", "p", "--model", run, "--out", "out.csv")
    assert colours(here / "out.csv") == {"p/a": "red", "p/b": "blue", "p/c": "red"}
    assert [row["mean_logprob"] == "-9.0" for row in rows_of(here / "out.csv")] == [1, 0, 0]


def test_a_version_2_job_resumes(here, capsys):
    shutil.copytree(FROZEN / "jobs/batch_job_v2", here, dirs_exist_ok=True)
    assert mmcap.translate("in.txt", "out.jsonl", model=TRANSLATOR) == EXPECTED["translations"]
    assert "already has 1 rows" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_an_unfinished_feature_folder_is_finished_as_it_was_begun(
    here, monkeypatch, capsys, version
):
    """Version 1 squashed the photographs, although this backbone's processor crops them."""
    networks.serve(FROZEN / "jobs/backbone", monkeypatch)
    shutil.copytree(FROZEN / f"jobs/features_v{version}", here / "out")
    for photo in shutil.copytree(FROZEN / "jobs/photos", here / "photos").iterdir():
        os.utime(photo, (0, 0))
    assert mmcap.extract("photos", "out", backbone="tiny/dinov2")["images"] == 3
    assert "already has 2 rows" in capsys.readouterr().err
    expected = np.load(FROZEN / f"jobs/expected_v{version}.npy")
    assert_allclose(np.load("out/features.npy"), expected, atol=4e-3)
    assert Recipe.beside(here / "out").version == version


def test_a_damaged_extraction_yields_to_overwrite(here, monkeypatch):
    networks.serve(FROZEN / "jobs/backbone", monkeypatch)
    shutil.copytree(FROZEN / "jobs/features_v2", here / "out")
    (here / "out/unfinished/job.json").write_text("")
    command = ("extract", FROZEN / "jobs/photos", "--out", "out", "--backbone", "tiny/dinov2")
    with pytest.raises(MmcapError, match=r"cannot resume.*--overwrite"):
        invoke(*command)
    assert invoke(*command, "--overwrite").startswith("wrote 3 images")


def test_caption_takes_what_a_model_takes(run, here):
    paint(here / "p/a", "red")
    paint(here / "b.bmp", "blue")
    green = Image.new("RGB", (8, 8), "green")
    vector = np.load(run.parent / "features/features.npy")[0]
    given = [here / "p", "b.bmp", green, np.asarray(green), vector]
    results = mmcap.caption(given, model=run)
    assert [row["image"] for row in results] == [str(here / "p/a"), "b.bmp", 2, 3, 4]
    expected = [f"a {colour} wall" for colour in ("red", "blue", "green", "green", "red")]
    assert [row["caption"] for row in results] == mmcap.load(run).caption(given) == expected
    assert mmcap.caption(np.asarray(green), model=run)[0]["caption"] == "a green wall"
    with pytest.raises(MmcapError, match="must be files"):
        mmcap.caption(given, model=run, out="out.csv")


def test_sidecars_replace_no_text_unless_asked(run, here):
    for name, colour in {"a.bmp": "red", "b.v2.bmp": "blue"}.items():
        paint(here / "p" / name, colour)
    (here / "p/a.txt").write_text("mine")
    for more, first in (((), "mine"), (("--overwrite",), "a red wall\n")):
        invoke("caption", "p", "--model", run, "--sidecars", *more)
        texts = [(here / "p" / name).read_text() for name in ("a.txt", "b.v2.txt")]
        assert texts == [first, "a blue wall\n"]
    paint(here / "p/a.png", "green")
    with pytest.raises(MmcapError, match="would share"):
        invoke("caption", "p", "--model", run, "--sidecars", "--overwrite")
