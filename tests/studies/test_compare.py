"""Comparing files of captions, and the marks and notes of the tables."""

import csv
import json
import re
import shutil
import statistics
import subprocess

import numpy as np
import pytest
from formats import write
from helpers import contents, invoke, spawn

import mmcap
from mmcap import MmcapError
from mmcap.metrics import per_image
from mmcap.studies import compare
from mmcap.studies.outputs import score_tables
from mmcap.studies.summary import Result, Scoring, summarise

REFERENCES = {f"{n}.jpg": [f"a{n} b{n} c{n} d{n} e{n} in the park"] for n in range(60)}
MARKUP = r"a|b *c* <i> $\x & _d_ 5% [e](f)"


def results(right):
    """The reference for the first `right` images, and a poor caption for the others."""
    return [
        {"image_id": image, "caption": own[0] if n < right else "in the"}
        for n, (image, own) in enumerate(REFERENCES.items())
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "refs.json", REFERENCES)
    seeds = {"base": (10, 11, 12), "steady": (50, 51, 52), "erratic": (2, 30, 58)}
    for name, counts in seeds.items():
        for seed, right in enumerate(counts):
            write(tmp_path / f"{name}{seed}.json", results(right))
    return tmp_path


SEEDS = ["base=base?.json", "steady=steady?.json", *(f"erratic=erratic{n}.json" for n in range(3))]


def cells(markdown, system):
    line = next(line for line in markdown.splitlines() if line.startswith(f"| {system} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_gap_is_marked_only_if_the_seeds_agree(folder):
    options = ["--references", "refs.json", "--metrics", "cider,mid_phrase", "--out", "out"]
    printed = invoke("compare", *SEEDS, *options)
    ciders = [mmcap.score(f"steady{n}.json", "refs.json")["cider"] for n in range(3)]
    expected = f"{statistics.mean(ciders):.1f} ± {statistics.stdev(ciders):.1f}"
    # "in the" ends in mid-phrase, and for that metric the lowest is best.
    assert cells(printed, "steady") == [f"**{expected}** †", "**15.0 ± 1.7** †"]
    assert not re.search("[*†]", "".join(cells(printed, "erratic") + cells(printed, "base")))
    assert "this table's 4 tests" in printed
    assert "not accounted for" not in printed
    rows = list(csv.DictReader((folder / "out/results.csv").read_text().splitlines()))
    assert list(rows[0])[:7] == ["group", "system", "metric", "seeds", "mean", "sd", "p_base"]
    assert float(rows[4]["p_base"]) < 0.001 < 0.2 < float(rows[4]["seed_p_base"])
    least = min(rows[2:], key=lambda row: float(row["seed_p_base"]))
    assert float(least["holm_p_base"]) == pytest.approx(4 * float(least["seed_p_base"]))
    latex = (folder / "out/results.tex").read_text()
    assert r"System & CIDEr & Mid-phrase \\" in latex
    assert rf"\textbf{{{expected}}}\rlap{{\textsuperscript{{\dag{{}}}}}}" in latex


def test_two_baselines_against_each_other_are_one_test(folder):
    rows = mmcap.compare(SEEDS[:2], "refs.json", baseline=["base", "steady"], metrics="cider")
    assert rows[0]["holm_p_steady"] == rows[1]["holm_p_base"] == rows[1]["seed_p_base"]


def test_a_p_value_that_the_correction_lifts_above_the_level_gets_no_mark():
    """Six images of six favour the second system, which has a two-sided chance of 2 / 64."""

    def rows_for(*metrics):
        def result(score):
            found = dict.fromkeys(metrics, per_image([score] * 6).rows)
            return [Result("en", dict.fromkeys(metrics, 100 * score), found)]

        systems = {"a": result(0.1), "b": result(0.2)}
        rows = summarise(Scoring(baselines=["a"], metrics=list(metrics)), systems)
        assert rows[-1]["seed_p_a"] == pytest.approx(2 / 64, abs=0.005)
        return score_tables(rows, ["a"], "")["scores"].rows

    assert rows_for("rouge_l")[1]["rouge_l"].marks == "†"
    assert rows_for("rouge_l", "mid_phrase")[1]["rouge_l"].marks == ""


@pytest.mark.parametrize(("vocabulary", "best"), [((), [False, True]), ((1,), [False, False])])
def test_the_lowest_perplexity_is_best_among_equal_vocabularies(vocabulary, best):
    systems = {
        "a": [Result("en", {"perplexity": 9.0}, {})],
        "b": [Result("en", {"perplexity": 8.0}, {}, vocabulary=vocabulary)],
    }
    assert [row["best"] for row in summarise(Scoring(), systems)] == best


def test_the_table_says_when_it_knows_nothing_of_seeds(folder):
    def printed(*files):
        return invoke("compare", *files, "--references", "refs.json", "--metrics", "cider")

    assert "seeds are not accounted for" in printed("base0.json", "steady0.json")
    mixed = printed("base0.json", "steady0.json", "erratic=erratic?.json")
    assert "one run each (steady0, base0)" in mixed
    assert "assumed to vary as much" in mixed


def test_files_are_paired_by_image_whatever_their_order_and_format(folder):
    write(folder / "backwards.json", results(10)[::-1])
    write(folder / "lines.txt", "\n".join(row["caption"] for row in results(10)))
    files = ["base0.json", "backwards.json", "lines.txt"]
    rows = json.loads(invoke("compare", *files, "--references", "refs.json", "--json"))
    assert {row["seed_p_base0"] for row in rows} == {None, 1}
    assert len({(row["metric"], row["mean"]) for row in rows}) == 3


def test_an_interval_is_that_of_the_mean_over_seeds(folder):
    """With ROUGE-L, a mean over seeds is a mean over images, whose error has a formula."""
    (row,) = mmcap.compare(SEEDS[2:], "refs.json", metrics="rouge_l", intervals=True)
    each = []
    for seed in range(3):
        mmcap.score(f"erratic{seed}.json", "refs.json", per_image="each.json", overwrite=True)
        each.append([x["rouge_l"] for x in json.loads((folder / "each.json").read_text())])
    half = 1.96 * np.mean(each, axis=0).std() / np.sqrt(60)
    expected = row["mean"] - half, row["mean"] + half
    assert (row["low"], row["high"]) == pytest.approx(expected, abs=0.15 * half)


def test_a_name_stays_text(folder):
    mmcap.compare({MARKUP: "base0.json", "b": "steady0.json"}, "refs.json", out="out")
    escaped = r"a\|b \*c\* \<i> \$\\x \& \_d\_ 5% [e]\(f)"
    assert (folder / "out/results.md").read_text().count(escaped) == 4
    assert r"\x" not in (folder / "out/results.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_the_latex_compiles(folder):
    systems = {MARKUP: "base?.json", "b": "steady0.json", "c": "erratic0.json"}
    mmcap.compare(systems, "refs.json", baseline=list(systems), intervals=True, out="out")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}"
    write(folder / "paper.tex", document % r"\begin{table}\input{out/results}\end{table}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_copy_of_a_seed_is_pointed_out(folder, capsys):
    shutil.copy("base0.json", "base3.json")
    mmcap.compare("base=base?.json", "refs.json")
    assert "base3.json has the same captions as base0.json" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compare", "report"])
def test_columns_are_chosen_as_for_score(folder, command):
    pairs = zip(REFERENCES.items(), results(10), strict=True)
    rows = [f"{image},{own[0]},{result['caption']}" for (image, own), result in pairs]
    write(folder / "both.csv", "\n".join(["key,caption,prediction", *rows]))
    given = [command, "both.csv", "--references", "both.csv", "--metrics", "cider", "--out", "out"]
    with pytest.raises(MmcapError, match="--results-column"):
        invoke(*given)
    columns = ["--results-column", "prediction", "--caption-column", "2"]
    invoke(*given, *columns, "--results-image-column", "key", "--image-column", "key")
    written = folder / ("out/results.md" if command == "compare" else "out")
    assert f"{mmcap.score('base0.json', 'refs.json')['cider']:.1f}" in written.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "compare results.csv --references refs.json --out .",
        "compare link.csv --references refs.json --out .",
        "compare base0.json --references results.csv --out .",
        "report base0.json --references refs.json --out base0.json",
        "report base0.json --references refs.json --out refs.json",
        "report en-captions.csv --references refs.json --out r.html --assets .",
    ],
)
def test_overwrite_does_not_replace_an_input(folder, line):
    rows = [f"{row['image_id']},{row['caption']}" for row in results(5)]
    for name in ("results.csv", "en-captions.csv"):
        write(folder / name, "\n".join(["image,caption", *rows]))
    (folder / "link.csv").symlink_to("results.csv")
    before = contents(folder)
    with pytest.raises(MmcapError, match="would change the input"):
        invoke(*line.split(), "--overwrite")
    assert contents(folder) == before


def test_a_table_that_appears_meanwhile_stays(folder, monkeypatch):
    def summarise_late(*given):
        write(folder / "out/results.md", "mine")
        return summarise(*given)

    monkeypatch.setattr(compare, "summarise", summarise_late)
    with pytest.raises(MmcapError, match=r"results-2\.md"):
        mmcap.compare("base0.json", "refs.json", out="out", overwrite=True)
    assert (folder / "out/results.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["base0.json", "fewer.json"], {}, "fewer.json has no caption for 1 of the 60"),
        (["fewer.json", "base0.json"], {}, "fewer.json has no caption for 1 of the 60"),
        (["base0.json", "twice.json"], {}, "twice.json"),
        (["de.json", "fr.json"], {}, "different languages"),
        (["a=base0.json", "a=base?.json"], {}, "same path twice"),
        (["a=nothing*.json"], {}, "nothing matches"),
        ({"a": []}, {}, "a has no files"),
        ([], {}, "at least one"),
        (["base0.json"], {"baseline": "base"}, "Did you mean base0"),
        (["base0.json"], {"metrics": "perplexity"}, "unknown metric"),
        (["base0.json"], {"out": "."}, "--overwrite"),
    ],
)
def test_a_comparison_that_cannot_be_made_says_why(folder, files, options, message):
    write(folder / "fewer.json", results(5)[1:])
    write(folder / "twice.json", results(5) + results(5)[:1])
    for lang in ("de", "fr"):
        write(folder / f"{lang}.json", [row | {"lang": lang} for row in results(5)])
    before = contents(folder)
    with pytest.raises(MmcapError, match=message):
        mmcap.compare(files, "refs.json", **{"out": "out"} | options)
    assert contents(folder) == before


def test_the_way_of_matching_names_is_told_once(folder):
    """The files give the images in different orders, so their examples would differ too."""
    for name, order in {"a": 1, "b": -1, "c": 1}.items():
        rows = [row | {"image_id": row["image_id"].removesuffix(".jpg")} for row in results(30)]
        write(folder / f"{name}.json", rows[::order])
    done = spawn("compare", "a.json", "b.json", "c.json", "--references", "refs.json")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("matched") == 1
