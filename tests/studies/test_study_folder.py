"""What a study may replace in its folder, what it may reuse, and the folders of older releases."""

import json
import shutil

import pytest
from formats import write
from helpers import ROOT, contents, invoke, spawn

import mmcap
from mmcap import MmcapError
from mmcap.studies.study_folder import Outcome

RELEASED, SECOND = ROOT / "tests/frozen/v1", ROOT / "tests/frozen/study-result-2"
STUDY, DATA = RELEASED / "study.yaml", RELEASED / "data"


def ablate(out, *more, study=STUDY):
    return invoke("ablate", study, "--data", DATA, "--out", out, *more)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "study", tmp_path / "study")


@pytest.mark.parametrize("inside", ["runs/notes.txt", "scores/mine.json", "runs/x-seed0/run.json"])
def test_a_folder_that_only_looks_like_a_study_is_left_alone(inside, tmp_path):
    for name in (inside, "results.csv"):
        write(tmp_path / name, "{}")
    before = contents(tmp_path)
    with pytest.raises(MmcapError, match=r"holds no study.*--overwrite"):
        ablate(tmp_path)
    assert contents(tmp_path) == before


def test_a_users_table_beside_the_studys_own_runs_needs_overwrite(released):
    shutil.rmtree(released / "scores")
    table = write(released / "results.csv", "mine")
    done = spawn("ablate", STUDY, "--data", DATA, "--out", released)
    assert done.returncode == 1
    assert "results.csv is not as this study wrote it" in done.stderr
    assert table.read_text() == "mine"
    ablate(released, "--overwrite")
    assert table.read_text().startswith("group,system")


def test_a_released_study_goes_on_and_its_table_is_kept(released):
    old = (released / "results.csv").read_text()
    ablate(released)
    assert (released / "results.csv.old-1").read_text() == old
    assert "holm_p_transfer" in (released / "results.csv").read_text()
    before = contents(released)
    ablate(released)
    assert contents(released) == before


@pytest.mark.parametrize("name", ["results.md", "results.tex", "results.csv"])
def test_a_table_that_was_edited_is_not_replaced(released, name):
    ablate(released)
    write(released / name, (released / name).read_text() + "my remark")
    before = contents(released)
    with pytest.raises(MmcapError, match=f"{name} is not as this study wrote it"):
        ablate(released)
    assert contents(released) == before


def test_a_longer_run_is_not_reported_for_fewer_epochs(released):
    ablate(released, "train.max_epochs=2")
    before = contents(released)
    assert (
        json.loads((released / "scores/all-mat-seed0.json").read_text())["training"]["epochs"] == 2
    )
    with pytest.raises(MmcapError, match="another --out"):
        ablate(released, "train.max_epochs=1")
    run = released / "runs/all-mat-seed0"
    with pytest.raises(MmcapError, match="has trained for 2 epochs"):
        invoke("train", run / "config.yaml", "--data", DATA, "--out", run, "train.max_epochs=1")
    assert contents(released) == before
    # mmcap 0.1 went on, and stored the longer run's scores under the lower limit.
    for path in (released / "scores").glob("*.json"):
        stored = json.loads(path.read_text())
        write(path, stored | {"config": stored["config"] | {"train.max_epochs": 1}})
    with pytest.raises(MmcapError, match="another --out"):
        ablate(released, "train.max_epochs=1")


def test_more_epochs_give_the_scores_of_a_fresh_study_to_a_transfer_model_too(tmp_path):
    keys = {"train.select": "perplexity", "train.max_epochs": 2}
    mmcap.ablate(STUDY, DATA, tmp_path / "continued", keys | {"train.max_epochs": 1})
    continued, fresh = (mmcap.ablate(STUDY, DATA, tmp_path / x, keys) for x in ("continued", "new"))
    assert [row["mean"] for row in continued] == pytest.approx([row["mean"] for row in fresh])
    assert (tmp_path / "continued/runs/all-transfer-seed0.old-1/run.json").exists()


def test_a_longer_run_is_not_reported_for_less_patience(tmp_path):
    """With so low a rate no epoch beats the first, so a patience of 1 ends it after the second."""
    study = write(tmp_path / "s.yaml", STUDY.read_text().replace("  mat: mat/mat_adam\n", ""))
    keys = ["train.learning_rate=1e-30", "train.max_epochs=3"]
    ablate(tmp_path / "out", *keys, study=study)
    with pytest.raises(MmcapError, match="another --out"):
        ablate(tmp_path / "out", *keys, "train.patience=1", study=study)


def test_a_version_1_result_gets_its_settings_from_its_signatures():
    stored = Outcome.load(ROOT / "tests/frozen/study-result-1/all-both-seed0.json")
    assert (stored.tokenizer, stored.mask_source) == ("ptb", 0.5)


def test_version_2_results_give_their_table_until_a_control_changes(tmp_path, capsys):
    out = shutil.copytree(SECOND, tmp_path / "study")
    text = STUDY.read_text() + "controls: [masked]\nmask_source: 0.25\n"
    mmcap.ablate(write(tmp_path / "s.yaml", text), DATA, out)
    assert not (out / "runs").exists()
    assert (out / "results.csv").read_text().count("25% masked") == 1
    assert contents(out / "scores") == contents(SECOND / "scores")
    shutil.copytree(RELEASED / "study/runs", out / "runs")
    scores = mmcap.report(out, tmp_path / "r.html", data=DATA)["de"]["scores"]
    assert [row["system"] for row in scores] == ["transfer", "mat"]
    capsys.readouterr()
    mmcap.ablate(write(tmp_path / "s.yaml", text.replace("0.25", "0.5")), DATA, out)
    said = capsys.readouterr().err
    assert "all-mat-seed0 is already scored" in said  # it reads no source
    assert "all-transfer-seed0 is already scored" not in said
