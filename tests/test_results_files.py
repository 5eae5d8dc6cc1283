"""Files of captions and references whose ids could be mistaken, and the formats of outputs."""

import csv
import json

import numpy as np
import pytest
from formats import write
from helpers import invoke

import mmcap
from mmcap import MmcapError, metrics
from mmcap.data.store import Store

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


@pytest.mark.parametrize(("name", "ids"), [("r.tsv", ["CXRa", "CXRb"]), ("r.txt", ["1", "2"])])
def test_other_ids_before_the_captions_are_not_scored_as_words(name, ids, tmp_path):
    texts = dict(zip(ids, TEXTS.values(), strict=True))
    results = write(tmp_path / name, [f"{image}\t{text}" for image, text in texts.items()])
    with pytest.raises(MmcapError, match="begins with an image's id"):
        mmcap.score(results, write(tmp_path / "refs.json", texts))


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


def test_a_line_that_could_not_be_translated_is_not_scored_as_empty(tmp_path):
    rows = [
        "line,source,translation,mean_logprob,error",
        "1,A dog.,Ein Hund.,-0.1,",
        "2,,,,too long",
    ]
    with pytest.raises(MmcapError, match="line 3 has no translation, but: too long"):
        mmcap.score(write(tmp_path / "out.csv", rows), [["Ein Hund."], ["Eine Katze."]])
    rows = ["image,lang,caption,mean_logprob,error", "a.jpg,en,A dog.,-0.1,", "b.jpg,en,,,damaged"]
    with pytest.raises(MmcapError, match="line 3 has no caption, but: damaged"):
        mmcap.score(write(tmp_path / "out.csv", rows), {"a.jpg": ["A dog."], "b.jpg": ["A cat."]})
