"""Each paper's tables, from its data set's own layout, by `prepare` and `ablate`."""

import csv

import formats
import numpy as np
import pytest
from helpers import STAND_IN_SPICE, as_arguments, fake_java, invoke, needs_java

import mmcap

BRIEF = as_arguments({"model.hidden": 8, "train.max_epochs": 1, "data.min_count": 1})


def tables_of(study, folder, *keys):
    keys = [*BRIEF, *keys]
    printed = invoke(
        "ablate", study, "--data", folder / "data", "--out", folder / "out", "--seeds", 0, *keys
    )
    with (folder / "out/results.csv").open(encoding="utf-8") as file:
        rows = {(x["group"], x["system"], x["metric"]): x for x in csv.DictReader(file)}
    return printed, rows


def cell(markdown, system, column):
    """The first table's entry."""
    lines = [[x.strip() for x in line.split("|")] for line in markdown.splitlines() if "|" in line]
    return next(line for line in lines if line[1] == system)[lines[0].index(column)]


@needs_java
def test_iapr_gives_both_of_elliotts_tables(tmp_path):
    np.save(tmp_path / "fc7.npy", abs(formats.VECTORS))
    invoke(
        *("prepare", "iapr", formats.iapr(tmp_path / "in", german=True)),
        *("--features", tmp_path / "fc7.npy", "--out", tmp_path / "data"),
        *("--feature-ids", formats.write(tmp_path / "ids.txt", formats.NAMES)),
    )
    printed, rows = tables_of("studies/elliott", tmp_path)
    assert cell(printed, "lm_to_lm", "BLEU-4 (paper)") == "17.8"
    assert cell(printed, "mlm", "Perplexity (paper)") == "10.35"
    assert "Tables 1 and 2 of Elliott et al." in printed
    assert rows["en", "mlm_to_lm", "bleu4"]["published"] == "23.1"
    compared = [row for row in rows.values() if row["published"]]
    assert len(compared) == 2 * 5 * 3
    assert all(float(row["mean"]) >= 0 for row in compared)


@needs_java
def test_coco_gives_mats_table_with_spice_once_that_is_installed(tmp_path, monkeypatch):
    random, boxes = np.random.default_rng(0), [[0, 0, 50, 50], [10, 10, 90, 90]]
    lines = [formats.tsv_line(n, boxes, random.random((2, 5))) for n in formats.NUMBERS.values()]
    invoke(
        *("prepare", "karpathy", formats.karpathy(tmp_path / "in", cocoid=True)),
        *("--objects", formats.write(tmp_path / "objects.tsv", lines), "--out", tmp_path / "data"),
    )
    monkeypatch.setenv("MMCAP_CORENLP", str(tmp_path))
    printed, rows = tables_of("studies/mat", tmp_path, "data.object_order=file")
    assert cell(printed, "mat", "CIDEr (paper)") == "105.8"
    assert ("all", "mat", "spice") not in rows
    monkeypatch.setenv("MMCAP_SPICE_JAVA", fake_java(tmp_path, STAND_IN_SPICE.format("1.8.0")))
    for name in ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"):
        (tmp_path / name).touch()
    printed, _ = tables_of("studies/mat", tmp_path, "data.object_order=file")
    assert cell(printed, "mat", "SPICE (paper)") == "18.9"
    assert cell(printed, "mat", "SPICE").strip("*") == "10.0"


def test_a_published_figure_of_an_unknown_system_is_refused(data, tmp_path):
    published = {"source": "a paper", "scores": {"all": {"mln": {"bleu4": 1}}}}
    study = {"systems": {"mlm": "elliott/mlm"}, "published": published}
    with pytest.raises(mmcap.MmcapError, match=r"published.*mln"):
        mmcap.ablate(formats.write(tmp_path / "study.yaml", study), data, tmp_path / "out")
