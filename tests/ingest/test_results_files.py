"""Files of captions and references whose ids could be mistaken, and the formats of outputs."""

import csv
import json
import os

import numpy as np
import pytest
from formats import write
from helpers import invoke

import mmcap
from mmcap import MmcapError, metrics
from mmcap.data.store import Store
from mmcap.ingest.results import read_results, write_results

TEXTS = {"a.jpg": "a dog runs in the park", "b.jpg": "two men sit on a bench"}
BACKWARDS = list(TEXTS.items())[::-1]


@pytest.mark.parametrize(
    "lines",
    [
        [f"{image},{text}" for image, text in BACKWARDS],
        ["image;caption", *(f"{image};{text}" for image, text in BACKWARDS)],
        [json.dumps({"image_id": image, "caption": text}) for image, text in BACKWARDS],
    ],
)
def test_a_table_in_a_text_file_is_paired_by_its_ids(lines, tmp_path):
    results, references = write(tmp_path / "r.txt", lines), write(tmp_path / "refs.json", TEXTS)
    assert mmcap.score(results, references)["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize("separator", ["\t", ",", " ||| "])
@pytest.mark.parametrize(
    ("name", "ids"),
    [("r.tsv", ["CXRa", "CXRb"]), ("r.txt", ["1", "2"]), ("r.txt", ["CXRa", "CXRb"])],
)
def test_other_ids_before_the_captions_are_not_scored_as_words(name, ids, separator, tmp_path):
    texts = dict(zip(ids, TEXTS.values(), strict=True))
    results = write(tmp_path / name, [image + separator + text for image, text in texts.items()])
    references = write(tmp_path / "refs.json", dict(reversed(texts.items())))
    with pytest.raises(MmcapError, match="--results-column"):
        mmcap.score(results, references)
    with pytest.raises(MmcapError, match="--results-image-column"):
        mmcap.score(results, references, results_column=2)
    scores = mmcap.score(results, references, results_column=2, results_image_column=1)
    assert scores["bleu4"] == pytest.approx(100)


def test_a_line_of_references_may_be_a_list(tmp_path):
    references = write(
        tmp_path / "refs.txt", [str([text, "other words"]) for text in TEXTS.values()]
    )
    scores = mmcap.score(list(TEXTS.values()), references)
    assert (scores["bleu4"], "refs:2" in scores["signature"]) == (pytest.approx(100), True)


@pytest.mark.parametrize(
    "extras", [[{"image": "2.jpg"}, {"image": "1.jpg"}], [{"split": "val"}, {"split": "test"}]]
)
def test_other_keys_of_coco_style_references_change_nothing(extras, tmp_path):
    rows = [{"image_id": n, "caption": text} for n, text in enumerate(TEXTS.values(), 1)]
    references = write(tmp_path / "refs.json", [a | b for a, b in zip(rows, extras, strict=True)])
    assert mmcap.score(write(tmp_path / "r.json", rows), references)["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize("path", ["folder", "folder/metadata.jsonl"])
def test_a_file_name_finds_its_features_whatever_the_image_id(path, tmp_path):
    rows = [{"file_name": f"{n}.png", "image_id": 1 - n, "text": f"Number {n}."} for n in (0, 1)]
    write(tmp_path / "folder/metadata.jsonl", list(map(json.dumps, rows)))
    write(tmp_path / "images.txt", ["0.png", "1.png"])
    np.save(tmp_path / "f.npy", np.float32([[0], [1]]))
    out = tmp_path / "data"
    mmcap.prepare("table", tmp_path / path, out, features=tmp_path / "f.npy", split="test")
    split = Store(out).split("test")
    numbers = split.arrays["image"][split.rows, 0]
    assert split.captions("en") == [[f"Number {n:.0f}."] for n in numbers]


def test_a_caption_is_never_taken_for_a_url():
    captions = {1: "Findings:", 2: "http://example.org is on a sign"}
    scores = mmcap.score(captions, {image: [text] for image, text in captions.items()})
    assert scores["bleu1"] == pytest.approx(100)


def test_a_set_of_captions_is_refused_since_it_has_no_order():
    with pytest.raises(TypeError, match="order"):
        metrics.score(set(TEXTS.values()), list(TEXTS.values()))


def test_scores_and_log_probabilities_take_the_format_of_their_suffix(trained, tmp_path):
    run, captions = trained("elliott/mlm"), tmp_path / "c.json"
    invoke(
        "evaluate", run, "--split", "val", "--out", captions, "--per-image", tmp_path / "e.jsonl"
    )
    each = list(map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines()))
    assert (len(each), "cider" in each[0]) == (20, True)
    found = mmcap.logprob(run, captions, "val", tmp_path / "l.csv")
    rows = csv.DictReader((tmp_path / "l.csv").read_text().splitlines())
    assert [json.loads(row["tokens"]) for row in rows] == [one["tokens"] for one in found]


def test_translations_that_a_spreadsheet_saved_are_read_in_their_order(tmp_path):
    rows = [f"x;{number};{text}" for number, text in enumerate(TEXTS.values(), 1)]
    references = write(tmp_path / "refs.json", TEXTS)
    saved = write(tmp_path / "t.csv", ["My run", "Source;Line;Translation", *rows])
    assert mmcap.score(saved, references)["bleu4"] == pytest.approx(100)
    with pytest.raises(MmcapError, match="Sort by it"):
        mmcap.score(write(saved, ["source;line;translation", *rows[::-1]]), references)


def test_an_empty_file_is_refused_and_an_empty_column_is_named(tmp_path, capsys):
    references = {"a.jpg": ["A dog."], "b.jpg": ["A cat."]}
    with pytest.raises(MmcapError, match=r"out\.txt is empty"):
        mmcap.score(write(tmp_path / "out.txt", ""), references)
    rows = [{"image_id": name, "caption": ""} for name in references]
    assert mmcap.score(write(tmp_path / "out.json", rows), references)["cider"] == 0
    assert "every caption of" in capsys.readouterr().err


def test_a_line_that_could_not_be_translated_is_not_scored_as_empty(tmp_path):
    rows = [
        "line,source,translation,mean_logprob,error",
        "1,A dog.,Ein Hund.,-0.1,",
        "2,,,,too long",
    ]
    with pytest.raises(MmcapError, match="line 3 has no caption, but: too long"):
        mmcap.score(write(tmp_path / "out.csv", rows), [["Ein Hund."], ["Eine Katze."]])
    rows = ["image,lang,caption,mean_logprob,error", "a.jpg,en,A dog.,-0.1,", "b.jpg,en,,,damaged"]
    with pytest.raises(MmcapError, match="line 3 has no caption, but: damaged"):
        mmcap.score(write(tmp_path / "out.csv", rows), {"a.jpg": ["A dog."], "b.jpg": ["A cat."]})


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv"])
def test_the_rows_of_translate_are_scored_without_options(suffix, tmp_path):
    rows = [
        {"line": 1, "source": "A dog runs home.", "translation": "- ein Hund rennt heim"},
        {"line": 2, "source": "", "translation": ""},
    ]
    write_results(file := tmp_path / f"out.{suffix}", rows)
    scores = mmcap.score(file, [["ein Hund rennt heim"], ["eine Katze"]], metrics="rouge_l")
    assert scores["rouge_l"] == pytest.approx(50)


def test_a_table_without_ids_is_scored_in_its_order(tmp_path):
    rows = [f"Der Satz {n}.,{text},{n}" for n, text in enumerate(TEXTS.values())]
    references = write(tmp_path / "refs.json", TEXTS)
    for lines, image in [
        (["src,mt", *(row[:-2] for row in rows)], None),
        (["src,mt,n", *rows], "none"),
    ]:
        file = write(tmp_path / "r.csv", lines)
        scores = mmcap.score(file, references, results_column="mt", results_image_column=image)
        assert scores["bleu4"] == pytest.approx(100)


def test_fairseq_gives_its_best_detokenised_sentence_and_loses_none(tmp_path):
    lines = ["H-1\t-0.5\ta c@@ at", "D-1\t-0.5\ta cat", "D-1\t-0.9\ta cow", "D-0\t-inf\t"]
    assert read_results(write(tmp_path / "log", lines)).captions == ["", "a cat"]
    with pytest.raises(MmcapError, match="lacks the line H-0"):
        read_results(write(tmp_path / "log", lines[:-1]))


@pytest.mark.parametrize(
    "form",
    [
        "[{n}] {x}",
        "{n}. {x}",
        "{x} (utt_{n})",
        "Caption: {x}",
        "{x} | Satz",
        "['{x}']",
        "{x}\t-0.{n}",
    ],
)
def test_lines_with_any_extra_structure_are_scored_only_as_they_are(form, tmp_path):
    lines = [form.format(n=number, x=text) for number, text in enumerate(TEXTS.values())]
    with pytest.raises(MmcapError, match="--as-is"):
        read_results(write(tmp_path / "r.txt", lines))
    assert read_results(tmp_path / "r.txt", as_is=True).captions == lines


def test_a_spreadsheets_one_column_loses_its_quotation_marks(tmp_path):
    file = write(tmp_path / "r.csv", ['"A dog, running."', "A cat."])
    assert read_results(file)[:2] == (None, ["A dog, running.", "A cat."])


def test_the_words_and_alternatives_beside_our_own_captions_are_no_rivals(tmp_path):
    extras = {"words": ["A", "dog."], "n_best": [{"caption": "A dog runs.", "score": -1.0}]}
    file = write(tmp_path / "r.json", [{"image_id": 7, "caption": "A dog."} | extras])
    assert read_results(file)[:2] == ([7], ["A dog."])


def test_markers_are_refused_in_any_format(tmp_path):
    marked = write(tmp_path / "r.json", {image: f"{text} </s>" for image, text in TEXTS.items()})
    with pytest.raises(MmcapError, match=r"'</s>'.*--as-is"):
        mmcap.score(marked, write(tmp_path / "refs.json", TEXTS))
    with pytest.raises(MmcapError, match=r"'</s>'.*--as-is"):
        mmcap.prepare("table", marked, tmp_path / "data")
    mmcap.prepare("table", marked, tmp_path / "data", as_is=True)
    unknown = write(tmp_path / "r.txt", ["<unk> runs", "<unk> sits on <unk>"])
    assert read_results(unknown).captions == ["<unk> runs", "<unk> sits on <unk>"]


@pytest.mark.parametrize(
    "name", ["a.txt", "a.csv", "a.json.gz", "a.tar", "a.parquet", "a.h5", "a.npy"]
)
def test_a_named_pipe_does_not_hang_a_reader(name, tmp_path):
    os.mkfifo(pipe := tmp_path / name)
    references = write(tmp_path / "refs.json", TEXTS)
    for read in (
        lambda: mmcap.prepare("table", pipe, tmp_path / "data"),
        lambda: mmcap.prepare("table", references, tmp_path / "data", features=pipe),
        lambda: mmcap.score(pipe, references),
        lambda: mmcap.score(references, pipe),
    ):
        with pytest.raises(MmcapError, match="is a pipe"):
            read()


def test_a_pipe_with_a_writer_is_read(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, "\n".join(TEXTS.values()).encode())
    os.close(writer)
    scores = mmcap.score(f"/dev/fd/{reader}", write(tmp_path / "refs.json", TEXTS))
    os.close(reader)
    assert scores["bleu4"] == pytest.approx(100)
