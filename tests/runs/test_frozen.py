"""What users stored must open in every later release. Never regenerate `frozen/`; add to it."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, metrics_of

import mmcap
from mmcap.data.store import Store

FROZEN = ROOT / "tests/frozen/v1"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())


def test_a_version_1_data_set_opens_whole():
    data = Store(FROZEN / "data")
    assert [len(data.split(name).captions("de")) for name in ("train", "val", "test")] == [24, 4, 4]
    assert data.split("test").ids[0] == "scene00028.jpg"
    assert data.arrays["image"].shape == (32, 4)
    assert data.arrays["object_boxes"].shape == (data.arrays["object_offsets"][-1], 4)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_version_1_run_decodes_and_resumes(name, tmp_path):
    run, data = shutil.copytree(FROZEN / "study/runs" / name, tmp_path / "run"), FROZEN / "data"
    expected = EXPECTED[name]
    results = mmcap.generate(run, "test", data=data, beam=1)
    assert [result["caption"] for result in results] == expected["captions"]
    perplexity = mmcap.evaluate(run, "test", data=data, beam=1)["perplexity"]
    assert perplexity == pytest.approx(expected["perplexity"], rel=1e-4)
    mmcap.train(run / "config.yaml", data, run, {"train.max_epochs": 2})
    assert metrics_of(run)[1]["train_loss"] == pytest.approx(expected["next_loss"], rel=1e-4)


def test_a_version_1_run_that_was_interrupted_in_an_epoch_goes_on(tmp_path, capsys):
    folder = shutil.copytree(FROZEN / "interrupted", tmp_path / "copy")
    run, data = folder / "run", folder / "data"
    assert mmcap.inspect(run, data=data)["run"]["extractor"] == "scenes"
    mmcap.train(run / "config.yaml", data, run)
    assert "after step 2 of epoch 2" in capsys.readouterr().err
    unbroken = json.loads((folder / "expected.json").read_text())
    assert [line["train_loss"] for line in metrics_of(run)] == pytest.approx(unbroken, rel=1e-4)


def test_an_export_is_described_as_in_version_1(tmp_path):
    """The artifact itself is not frozen, since JAX refuses old ones."""
    mmcap.export(FROZEN / "study/runs/all-transfer-seed0", tmp_path)
    now, then = (json.loads((folder / "export.json").read_text()) for folder in (tmp_path, FROZEN))
    assert {key: now[key] for key in then} == then


def test_version_1_study_results_give_their_table(tmp_path):
    shutil.copytree(FROZEN / "study/scores", tmp_path / "scores")
    rows = mmcap.ablate(FROZEN / "study.yaml", FROZEN / "data", tmp_path)
    stored = list(csv.DictReader((FROZEN / "study/results.csv").read_text().splitlines()))
    assert not (tmp_path / "runs").exists()
    for row, expected in zip(rows, stored, strict=True):
        assert row["mean"] == pytest.approx(float(expected["mean"]))
        assert (row["p_transfer"] or 0) == pytest.approx(float(expected["p_transfer"] or 0))


SECOND = ROOT / "tests/frozen/v2"


def test_a_version_2_run_decodes_and_resumes_whole_or_packed(tmp_path, capsys):
    """It has subwords, two languages, averaged weights and a self-critical epoch in progress."""
    folder = shutil.copytree(SECOND, tmp_path / "copy")
    run, data, expected = (
        folder / "run",
        FROZEN / "data",
        json.loads((folder / "expected.json").read_text()),
    )
    for one in (run, folder / "packed"):
        assert mmcap.translate(expected["sources"], model=one) == expected["translations"]
    mmcap.train(run / "config.yaml", data, run)
    assert "after step 1 of epoch 2" in capsys.readouterr().err
    # The second reward depends on the samples, which a seed fixes only within one release.
    first, second = metrics_of(run)
    assert first["train_reward"] == pytest.approx(expected["rewards"][0], rel=1e-3)
    assert second["step"] == 2 * first["step"]
    assert second["val_perplexity"] == pytest.approx(first["val_perplexity"], rel=0.01)


def test_a_version_1_feature_folder_is_prepared_with_its_recipe(tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\na.png,A wall.\nb.png,A door.\n")
    mmcap.prepare(
        "table",
        tmp_path / "captions.csv",
        tmp_path / "data",
        features=FROZEN / "features",
        split="test",
    )
    data = Store(tmp_path / "data")
    assert (data.origin.extractor, data.origin.recipe.size) == ("facebook/dinov2-small+boxes", 224)
    assert data.origin.ground_truth_boxes
    assert data.arrays["object_features"].shape == (1, 384)


THIRD = ROOT / "tests/frozen/v3"


def test_a_version_3_run_decodes_and_resumes_whole_or_averaged(tmp_path, capsys):
    """It has a tokeniser of its own, two kept epochs, and the scores of its starting weights."""
    folder, data = shutil.copytree(THIRD, tmp_path / "copy"), FROZEN / "data"
    run, expected = folder / "run", json.loads((folder / "expected.json").read_text())
    weights = {"epoch 1": (run, 1), "epoch 2": (run, 2), "averaged": (folder / "averaged", "best")}
    for name, (path, checkpoint) in weights.items():
        scores = mmcap.evaluate(path, "test", data=data, checkpoint=checkpoint)
        assert scores["perplexity"] == pytest.approx(expected[name], rel=1e-4)
        assert "|tok:none|" in scores["signature"]
    mmcap.train(run / "config.yaml", data, run, {"train.max_epochs": 3})
    first, _, third = metrics_of(run)
    assert first["start"]["epoch"] == 0
    assert third["train_loss"] == pytest.approx(expected["next_loss"], rel=1e-4)
    (tmp_path / "c.csv").write_text("image,caption\nscene00000.jpg,A dog.\nx.jpg,A cat.\n")
    np.save(tmp_path / "f.npy", np.ones((2, 4)))
    options = {"features": tmp_path / "f.npy", "lang": "de", "split": "test"}
    mmcap.prepare("table", tmp_path / "c.csv", tmp_path / "seen", **options)
    mmcap.evaluate(folder / "averaged", "test", data=tmp_path / "seen")
    assert "1 of the 2 test images" in capsys.readouterr().err


FOURTH = ROOT / "tests/frozen/v4"


def test_a_version_4_run_decodes_and_resumes_whole_or_saved(tmp_path):
    """One rehearses German with frozen weights. The other has special ids of its own."""
    folder = shutil.copytree(FOURTH, tmp_path / "copy")
    run, expected = folder / "run", json.loads((folder / "expected.json").read_text())
    saved = mmcap.load(folder / "saved")
    assert saved.vocabulary.special == (5, 3, 0, 1)
    assert saved.evaluate("test")["perplexity"] == pytest.approx(expected["saved perplexity"], 1e-4)
    perplexity = mmcap.evaluate(run, "test", checkpoint="last")["perplexity"]
    assert perplexity == pytest.approx(expected["perplexity"], rel=1e-4)
    mmcap.train(run / "config.yaml", folder / "english", run, {"train.max_epochs": 2})
    assert metrics_of(run)[1]["train_loss"] == pytest.approx(expected["next_loss"], rel=1e-4)


def test_a_version_4_run_keeps_the_centres_of_its_features_and_source_vectors():
    expected = json.loads((FOURTH / "expected_centred.json").read_text())
    scores = mmcap.evaluate(FOURTH / "centred", "test", data=FROZEN / "data")
    assert scores["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)


def test_a_version_4_run_of_adapters_finds_its_base(tmp_path):
    model = mmcap.load(shutil.copytree(FOURTH / "adapted", tmp_path / "copy") / "saved")
    expected = json.loads((FOURTH / "adapted/expected.json").read_text())
    (result,) = model.describe(source="a dog runs", mean_logprob=True)
    assert result["caption"] == expected["caption"]
    assert result["mean_logprob"] == pytest.approx(expected["mean_logprob"], abs=1e-4)


def test_a_version_3_data_set_opens_with_its_recipe():
    data = Store(FOURTH / "data")
    data.verify()
    assert (data.manifest["version"], data.origin.recipe.crop_from) == (3, 256)
    assert data.split("test").captions("en") == [["A wall."]]


def test_a_version_1_batch_job_resumes(tmp_path, capsys):
    out = shutil.copytree(FROZEN / "batch_job", tmp_path / "copy") / "out.jsonl"
    expected = json.loads((SECOND / "expected.json").read_text())
    mmcap.translate(expected["sources"], out, model=SECOND / "packed")
    assert "already has 2 rows" in capsys.readouterr().err
    rows = map(json.loads, out.read_text().splitlines())
    assert [row["translation"] for row in rows] == expected["translations"]
