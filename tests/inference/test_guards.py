"""Using a run on other data, and `inspect`."""

import json
import shutil

import formats
import numpy as np
import pytest
from formats import write
from helpers import TINY, invoke

import mmcap
from mmcap import MmcapError
from mmcap.data.statistics import look_unrelated, profile
from mmcap.data.store import Store

GERMAN = TINY | {"data.target": "de"}
MODELS = ("elliott/mlm", "mat/mat_adam")


@pytest.fixture
def changed(scenes, tmp_path):
    """Prepare the scenes with their image vectors changed."""

    def prepare(change, **options):
        np.save(tmp_path / "features.npy", change(np.load(scenes / "features.npy")))
        files = {"feature_ids": scenes / "images.txt", "objects": scenes / "objects.npz"}
        out = tmp_path / "changed"
        mmcap.prepare("multi30k", scenes, out, features=tmp_path, overwrite=True, **files | options)
        return out

    return prepare


@pytest.mark.parametrize("factor", [0, 1 / 255, 255])
def test_features_of_another_scale_are_warned_of(trained, changed, capsys, factor):
    run = trained("elliott/mlm")
    mmcap.evaluate(run, "test", data=changed(lambda x: x * 1.01))
    assert "warning" not in capsys.readouterr().err
    scores = mmcap.evaluate(run, "test", data=changed(lambda x: x * factor))
    assert "Were they scaled differently?" in capsys.readouterr().err
    assert factor or scores["distinct"] == pytest.approx(100 / 21)


def test_features_of_another_named_extractor_are_refused(changed, tmp_path):
    run, short = tmp_path / "run", GERMAN | {"train.max_epochs": 1}
    mmcap.train("elliott/mlm", changed(lambda x: x, extractor="VGG-16"), run, short)
    assert mmcap.generate(run, "test", data=changed(lambda x: x, extractor="vgg-16"))
    with pytest.raises(MmcapError, match=r"from VGG-16.*from VGG-19"):
        mmcap.generate(run, "test", data=changed(lambda x: x, extractor="VGG-19"))


def test_an_unnamed_extractor_is_told_from_other_pictures(real, tmp_path):
    folder = real / "flickr8k/features"
    names, dino = (folder / "images.txt").read_text().split(), np.load(folder / "dinov2-small.npy")
    lines = (real / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    dogs = np.isin(names, [line.split("#")[0] for line in lines if " dog " in line])

    def profile_of(vectors):
        np.save(tmp_path / "f.npy", vectors)
        images = write(tmp_path / "list.txt", names[: len(vectors)])
        mmcap.prepare("table", images, tmp_path / "d", features=tmp_path / "f.npy", overwrite=True)
        return profile(Store(tmp_path / "d").split("test"), "image")

    known = profile_of(dino[:2000])
    assert not look_unrelated(known, profile_of(dino[dogs]))
    assert look_unrelated(known, profile_of(np.load(folder / "resnet50-first100.npy")[:, :384]))


def test_resuming_with_changed_data_names_what_changed(trained, changed, scenes, tmp_path):
    run = trained("elliott/mlm")
    with pytest.raises(MmcapError, match=r"differs in the content of image\.npy\. "):
        mmcap.train("elliott/mlm", changed(lambda x: x + 1), run, GERMAN)
    copy = shutil.copytree(scenes, tmp_path / "scenes")
    for file in copy.glob("task1/*/val.*"):
        write(file, file.read_text().splitlines()[1:])
    mmcap.prepare("multi30k", copy, tmp_path / "fewer", features=copy)
    with pytest.raises(MmcapError, match=r"val images \(20, now 19\)"):
        mmcap.train("elliott/mlm", tmp_path / "fewer", run, GERMAN)


def test_a_run_keeps_its_own_words_and_needs_no_newer_key(trained, scenes, tmp_path):
    run = shutil.copytree(trained("elliott/mlm"), tmp_path / "run")
    expected = mmcap.generate(run, "test")
    config = (run / "config.yaml").read_text()
    assert "  layers: 1\n" in config
    write(run / "config.yaml", config.replace("  layers: 1\n", ""))
    copy = shutil.copytree(scenes, tmp_path / "scenes")
    for file in copy.glob("task1/raw/*.de"):  # as many words as before, but others
        write(file, file.read_text().replace("e", "ee"))
    mmcap.prepare("multi30k", copy, tmp_path / "other", features=copy)
    assert mmcap.generate(run, "test", data=tmp_path / "other") == expected


def test_scores_that_use_ground_truth_boxes_say_so(trained, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    manifest = Store(copy).manifest
    write(copy / "manifest.json", manifest | {"origin": {"ground_truth_boxes": True}})
    signatures = [mmcap.evaluate(trained(c), "test", data=copy)["signature"] for c in MODELS]
    assert ["boxes:ground-truth" in signature for signature in signatures] == [False, True]


@pytest.fixture
def small(tmp_path):
    rows = ["image,caption,lang,split", "1,a dog a dog,en,train", "2,A dog.,en,train"]
    rows += ["2,a dog,en,test", "3,a red dog runs,en,val", "3,A red dog runs!,de,val"]
    np.savez(tmp_path / "objects.npz", image_id=[1, 1, 1], features=np.ones((3, 2)))
    file = write(tmp_path / "small.csv", rows)
    mmcap.prepare("table", file, tmp_path / "small", objects=tmp_path / "objects.npz")
    return tmp_path / "small"


def test_inspect_counts_and_warns(small):
    facts = json.loads(invoke("inspect", small, "--json"))
    train, val = facts["splits"]["train"], facts["splits"]["val"]
    assert train["languages"]["en"]["words_per_caption"] == {"min": 2, "mean": 3, "max": 4}
    assert (train["languages"]["en"]["coverage"], val["languages"]["en"]["coverage"]) == (100, 50)
    assert train["objects"] == {"min": 0, "mean": 1.5, "max": 3, "images_without": 1}
    assert facts["overlaps"] == [{"splits": ["train", "test"], "images": 1, "examples": ["2"]}]
    assert facts["warnings"][0] == "train and test share 1 images"
    assert "source sentence is also a reference" in facts["warnings"][1]
    assert "  en: 2 captions of 3.0 (2 to 4) words, 2 distinct; 100.0% in" in invoke(
        "inspect", small
    )


def test_inspect_describes_a_run_even_without_its_data(trained, tmp_path):
    run = shutil.copytree(trained("elliott/mlm_to_lm"), tmp_path / "run")
    facts = mmcap.inspect(run)
    words, hidden = facts["run"]["words"]["de"] + 4, TINY["model.hidden"]
    assert facts["run"]["parameters"] == words * (2 * hidden + 1) + 9 * hidden**2 + 6 * hidden
    assert facts["splits"]["test"]["languages"]["en"]["coverage"] == 100
    marker = json.loads((run / "run.json").read_text())
    write(run / "run.json", marker | {"data": marker["data"] | {"path": str(tmp_path / "gone")}})
    assert "epochs: 5; the best is" in invoke("inspect", run)
    assert "has moved or changed" in mmcap.inspect(run)["warnings"][0]


def test_inspect_finds_the_source_sentences_among_flickr8ks_references(real, tmp_path):
    mmcap.prepare("multi30k", real / "multi8k", tmp_path / "multi8k", task=1)
    mmcap.prepare("flickr", real / "flickr8k", tmp_path / "flickr8k")
    warnings = mmcap.inspect(tmp_path / "multi8k", against=tmp_path / "flickr8k")["warnings"]
    assert any(warning.startswith("for 902 of the 1,000 test images") for warning in warnings), (
        warnings
    )
    assert not any("training images here" in warning for warning in warnings)


def test_inspect_finds_training_images_in_another_data_sets_test_split(tmp_path):
    mmcap.prepare("table", formats.table(tmp_path), tmp_path / "a", split="train")
    mmcap.prepare("table", formats.table(tmp_path), tmp_path / "b")
    warnings = mmcap.inspect(tmp_path / "a", against=tmp_path / "b")["warnings"]
    assert f"2 of the 2 test images of {tmp_path / 'b'} are training images here" in warnings
