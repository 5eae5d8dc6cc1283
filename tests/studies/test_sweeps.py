"""A study that lists values, chooses among them on validation, and scores the choice on test."""

import csv
import json
import shutil
import statistics

import pytest
from formats import write
from helpers import TINY

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.studies.study import grid, load_study

STUDY = """
systems:
  mlm: elliott/mlm
  fixed: {config: elliott/mlm, overrides: {train.learning_rate: 0.01, decode.max_length: 12}}
sweep:
  train.learning_rate: [1e-5, 0.02]
  decode.max_length: [2, 12]
baselines: [fixed]
seeds: [0, 1]
metrics: [cider, perplexity]
"""
SWEPT = ("train.learning_rate", "decode.max_length")
SHORT = {k: x for k, x in TINY.items() if k not in SWEPT} | {
    "train.max_epochs": 1,
    "data.target": "de",
}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def swept(data, tmp_path_factory):
    """The study's folder and its rows."""
    folder = tmp_path_factory.mktemp("sweep")
    rows = mmcap.ablate(write(folder / "study.yaml", STUDY), data, folder / "out", SHORT)
    return folder / "out", rows


def cider(out, rate, split, max_length):
    runs = [out / f"runs/all-mlm@train.learning_rate={rate}-seed{seed}" for seed in (0, 1)]
    return statistics.mean(mmcap.evaluate(x, split, max_length=max_length)["cider"] for x in runs)


def test_only_the_best_on_validation_is_scored_on_test_and_only_afterwards(swept):
    out, rows = swept
    expected = {
        f"decode.max_length={length},train.learning_rate={rate}": cider(out, rate, "val", length)
        for rate in (1e-5, 0.02)
        for length in (2, 12)
    }
    candidates = table(out / "sweep.csv")
    assert {x["settings"]: float(x["mean"]) for x in candidates} == pytest.approx(expected)
    best = max(expected, key=expected.get)
    assert best == "decode.max_length=12,train.learning_rate=0.02"
    assert [x["settings"] for x in candidates if x["chosen"] == "True"] == [best]
    assert (rows[0]["settings"], rows[0]["mean"]) == (best, cider(out, 0.02, "test", 12))
    stored = sorted(out.glob("s*/*.json"), key=lambda path: path.stat().st_mtime_ns)
    assert [json.loads(path.read_text())["split"] for path in stored] == ["val"] * 8 + ["test"] * 4
    assert {x.parent.name.partition("-seed")[0] for x in out.glob("runs/*/captions-*")} == {
        "all-mlm@train.learning_rate=0.02",
        "all-fixed",
    }
    assert len(list((out / "runs").iterdir())) == 6  # a way of decoding needs no run of its own


def test_a_sweep_is_rebuilt_from_its_scores_in_any_order_of_values(swept, data, tmp_path):
    out = shutil.copytree(swept[0], tmp_path / "out", ignore=shutil.ignore_patterns("runs"))
    study = write(tmp_path / "study.yaml", STUDY.replace("[1e-5, 0.02]", "[2e-2, 0.00001]"))
    assert mmcap.ablate(study, data, out, SHORT) == swept[1]
    assert not (out / "runs").exists()


@pytest.mark.parametrize("has_index", [True, False])
def test_a_report_shows_the_chosen_candidate_as_it_was_decoded(swept, data, tmp_path, has_index):
    out = shutil.copytree(swept[0], tmp_path / "out")
    study = write(tmp_path / "study.yaml", STUDY.replace("[2, 12]", "[2]"))
    rows = mmcap.ablate(study, data, out, SHORT)
    (out / ("results.csv" if has_index else "study.json")).unlink()  # mmcap 0.1 wrote no index
    scores = mmcap.report(out, tmp_path / "report.html", split="test")["de"]["scores"]
    assert [row["system"] for row in scores] == ["fixed", "mlm"]
    assert rows[0]["mean"] != swept[1][0]["mean"]
    assert scores[1]["cider"] == f"{rows[0]['mean']:.1f} ± {rows[0]['sd']:.1f}"


def test_a_lower_perplexity_wins_and_a_candidate_that_diverges_loses(swept, data, tmp_path):
    out = shutil.copytree(swept[0], tmp_path / "out")
    text = STUDY.replace("[1e-5,", "[1e38, 1e-5,").replace("[2, 12]", "[12]") + "select: perplexity"
    mmcap.ablate(write(tmp_path / "study.yaml", text), data, out, SHORT, seeds=[0])
    diverged, slow, good = table(out / "sweep.csv")
    assert (diverged["mean"], diverged["chosen"], good["chosen"]) == ("", "False", "True")
    assert float(good["mean"]) < float(slow["mean"])
    write(tmp_path / "study.yaml", text.replace("1e38, 1e-5, 0.02", "1e38"))
    with pytest.raises(MmcapError, match="every candidate of all-mlm diverged"):
        mmcap.ablate(tmp_path / "study.yaml", data, out, SHORT, seeds=[0])


def cells_of(text, data, tmp_path, overrides=None):
    study = load_study(write(tmp_path / "study.yaml", text), {"seeds": [0]})
    return grid(study, tmp_path, overrides or {}, Store(data))


def test_a_list_is_one_value_unless_it_is_under_sweep(data, tmp_path):
    text = "{systems: {m: elliott/mlm}, %s: {train: {buckets: %s}}}"
    (cell,) = cells_of(text % ("overrides", "[[1, 8], [1, 12]]"), data, tmp_path)
    assert (cell.name, cell.config.train.buckets) == ("all-m-seed0", ((1, 8), (1, 12)))
    cells = cells_of(text % ("sweep", "[null, [[1, 8], [1, 12]]]"), data, tmp_path)
    assert [x.config.train.buckets for x in cells] == [None, ((1, 8), (1, 12))]


def test_the_last_level_that_names_a_key_decides_whether_it_is_swept(data, tmp_path):
    text = """
    systems:
      shared: elliott/mlm_to_lm
      own: {config: elliott/mlm_to_lm, sweep: {model.hidden: [4]}}
    groups: {de: {data.target: de, data.source: en}}
    sweep: {model.hidden: [8, 16]}
    """
    cells = cells_of(text, data, tmp_path)
    assert [(x.config.model.hidden, x.source.model.hidden) for x in cells] == [
        (8, 8),
        (16, 16),
        (4, 4),
    ]
    fixed = cells_of(text, data, tmp_path, {"model.hidden": 2})
    assert [(x.name, x.config.model.hidden) for x in fixed] == [
        ("de-shared-seed0", 2),
        ("de-own-seed0", 2),
    ]
