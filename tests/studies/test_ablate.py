import csv
import json
import shutil
import statistics

import pytest
from formats import write
from helpers import TINY, as_arguments, contents, invoke, metrics_of

import mmcap
from mmcap import MmcapError
from mmcap.runs.checkpoints import Checkpoints
from mmcap.runs.run import Run
from mmcap.studies.study_folder import Outcome

STUDY = """
systems:
  mlm: elliott/mlm
  mlm_to_lm: elliott/mlm_to_lm
  lm_to_lm: {config: elliott/lm_to_lm, overrides: {data.min_count: 2}}
groups:
  de: {data.source: en, data.target: de}
  en: {data.source: de, data.target: en}
baselines: [mlm]
seeds: [0, 1]
metrics: [bleu4, cider, perplexity]
controls: [source]
"""
SHORT = TINY | {"train.max_epochs": 2}


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    """A study that broke off at its sixth save and was started again."""
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.yaml").write_text(STUDY)
    save, saves = Checkpoints.save, []

    def failing_once(self, *state):
        saves.append(self)
        if len(saves) == 6:
            raise KeyboardInterrupt
        save(self, *state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save", failing_once)
        with pytest.raises(KeyboardInterrupt):
            mmcap.ablate(folder / "study.yaml", data, folder / "out", SHORT)
        invoke(
            "ablate",
            folder / "study.yaml",
            "--data",
            data,
            "--out",
            folder / "out",
            *as_arguments(SHORT),
        )
    return folder, len(saves)


def test_every_model_trains_once_and_sources_are_shared_within_a_seed(study):
    folder, saves = study
    runs = folder / "out/runs"
    assert len(list(runs.iterdir())) == 12 + 4  # only the `lm` sources are runs of their own
    assert saves == 16 * 2 + 1
    for seed in (0, 1):
        assert metrics_of(runs / f"de-mlm_to_lm-seed{seed}/source") == metrics_of(
            runs / f"en-mlm-seed{seed}"
        )
    assert metrics_of(runs / "en-mlm-seed0") != metrics_of(runs / "en-mlm-seed1")


def test_the_tables_hold_the_mean_and_deviation_of_the_runs(study):
    out = study[0] / "out"
    ciders = [
        mmcap.evaluate(out / f"runs/de-lm_to_lm-seed{seed}", "test")["cider"] for seed in (0, 1)
    ]
    mean, deviation = statistics.mean(ciders), statistics.stdev(ciders)
    lines = csv.DictReader((out / "results.csv").read_text().splitlines())
    rows = {(row["system"], row["metric"]): row for row in lines if row["group"] == "de"}
    row = rows["lm_to_lm", "cider"]
    assert (float(row["mean"]), float(row["sd"])) == pytest.approx((mean, deviation))
    assert float(row["p_mlm"]) < 0.01
    assert rows["mlm", "cider"]["p_mlm"] == rows["lm_to_lm", "perplexity"]["p_mlm"] == ""
    assert ("lm_to_lm", "cider (shuffled source)") in rows
    assert ("mlm", "cider (shuffled source)") not in rows
    for name in ("results.md", "results.tex"):
        assert f"{mean:.1f} ± {deviation:.1f}" in (out / name).read_text()
    assert r"lm\_to\_lm" in (out / "results.tex").read_text()


def test_the_scores_alone_give_the_tables_again(study, data, tmp_path):
    folder = study[0]
    shutil.copytree(folder / "out/scores", tmp_path / "scores")
    mmcap.ablate(folder / "study.yaml", data, tmp_path, SHORT)
    assert not (tmp_path / "runs").exists()
    assert (tmp_path / "results.csv").read_text() == (folder / "out/results.csv").read_text()
    before = contents(tmp_path)
    with pytest.raises(MmcapError, match=r"model\.hidden=32"):
        mmcap.ablate(folder / "study.yaml", data, tmp_path, SHORT | {"model.hidden": 8})
    assert contents(tmp_path) == before


def test_a_failed_metric_is_shown_as_failed(study, data, tmp_path, monkeypatch):
    out = shutil.copytree(study[0] / "out", tmp_path / "out")
    (tmp_path / "study.yaml").write_text(STUDY.replace("bleu4,", "meteor,"))
    monkeypatch.setenv("PATH", "")
    rows = mmcap.ablate(tmp_path / "study.yaml", data, out, SHORT, seeds=[0])
    assert {row["mean"] for row in rows if row["metric"] == "meteor"} == {None}
    assert all(row["mean"] > 0 for row in rows if row["metric"] == "cider")
    assert all("failed" in (out / f"results.{kind}").read_text() for kind in ("md", "csv", "tex"))
    assert (
        "Java"
        in json.loads((out / "scores/de-mlm-seed0.json").read_text())["scores"]["meteor_error"]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("baselines: [mlm]", "baselines: [mln]", "Did you mean mlm"),
        ("seeds:", "seed:", "Did you mean seeds"),
        ("[0, 1]", "[0, 0]", "same name"),
        ("data.min_count", "data.mincount", "Did you mean data.min_count"),
        ("data.min_count", "seed", "--seeds"),
        ("  mlm_to_lm:", "  ../=cmd():", "should match pattern"),
        ("cider", "cidre", "Did you mean cider"),
        ("data.min_count: 2", "data.tokenizer: none", "different tokens.*key `tokenizer`"),
        ("seeds:", "sweep: {model.hidden: 8}\nseeds:", "list of values for model.hidden"),
        ("seeds:", "sweep: {model.hiden: [8]}\nseeds:", "Did you mean model.hidden"),
        ("seeds:", "sweep: {model.hidden: [8, -1]}\nseeds:", "model.hidden is -1"),
        ("seeds:", "sweep: {train.l2: [1e-3, 0.001]}\nseeds:", "same name"),
        ("seeds:", "sweep: {seed: [1, 2]}\nseeds:", "--seeds"),
        ("{data.min_count: 2}", "{}, sweep: {data.target: [de]}", "cannot be swept"),
        ("{data.min_count: 2}", "{train.l2: 1}, sweep: {train.l2: [2]}", "in both"),
        ("seeds:", f"sweep: {{train.l2: {[*range(1001)]}}}\nseeds:", "1,001 combinations"),
        ("seeds:", "sweep: {train.l2: [0, 1]}\nselect: distinct\nseeds:", "select: cider"),
        ("seeds:", "sweep: {data.min_count: [1, 2]}\nselect: perplexity\nseeds:", "vocabulary"),
    ],
)
def test_a_bad_study_is_refused_before_anything_trains(data, tmp_path, old, new, message):
    (tmp_path / "study.yaml").write_text(STUDY.replace(old, new))
    with pytest.raises(MmcapError, match=message):
        mmcap.ablate(tmp_path / "study.yaml", data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_replacing_the_data_set_does_not_change_what_later_seeds_train_on(
    study, data, scenes, tmp_path, monkeypatch
):
    own, other = (shutil.copytree(x, tmp_path / x.name) for x in (data, scenes))
    captions = other / "task1/raw/train.de"
    write(captions, captions.read_text().replace("Hund", "Wolf"))
    save = Outcome.save

    def save_and_replace_the_data(outcome):
        save(outcome)
        mmcap.prepare("multi30k", other, own, features=other, overwrite=True)

    monkeypatch.setattr(Outcome, "save", save_and_replace_the_data)
    file = write(tmp_path / "s.yaml", "{systems: {mlm: elliott/mlm}, seeds: [0, 1]}")
    mmcap.ablate(file, own, tmp_path / "out", SHORT | {"data.target": "de"})
    assert "Wolf" in (own / "captions.jsonl").read_text()
    later = tmp_path / "out/runs/all-mlm-seed1"
    assert "hund" in Run(later).vocabulary
    assert metrics_of(later) == metrics_of(study[0] / "out/runs/de-mlm-seed1")


def test_a_study_scores_with_its_configs_tokenizer_or_with_its_own(data, tmp_path):
    text = "{systems: {mlm: elliott/mlm}, seeds: [0], metrics: [cider]%s}"
    keys, means = SHORT | {"data.target": "de", "data.tokenizer": "none"}, set()
    for key, tokenizer in (("", "none"), (", tokenizer: ptb", "ptb")):
        (row,) = mmcap.ablate(write(tmp_path / "s.yaml", text % key), data, tmp_path / "out", keys)
        run = tmp_path / "out/runs/all-mlm-seed0"
        assert row["mean"] == mmcap.evaluate(run, "test", tokenizer=tokenizer)["cider"]
        assert f"tok:{tokenizer}" in (tmp_path / "out/results.md").read_text()
        means.add(row["mean"])
    assert len(means) == 2
