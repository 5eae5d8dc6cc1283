import csv
import json

import pytest
from formats import write
from helpers import invoke
from pycocoevalcap.cider.cider import Cider

import mmcap
from mmcap import MmcapError
from mmcap.ingest.results import check_results_path, read_results, write_results

REFERENCES = {
    7: ["A dog runs fast.", "A brown\ndog."],
    42: ["Two cats sleep here."],
    9: ["A bird."],
}


@pytest.fixture
def coco(tmp_path):
    entries = [
        {"image_id": i, "caption": text} for i, texts in REFERENCES.items() for text in texts
    ]
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": [{"id": 9}, {"id": 7}, {"id": 42}], "annotations": entries})
    )
    return tmp_path / "coco.json"


def results_file(folder, entries):
    path = folder / "results.json"
    path.write_text(
        json.dumps([{"image_id": i, "caption": text} for i, text in entries]), "utf-8-sig"
    )
    return path


def test_captions_meet_references_by_id_in_any_order_and_subset(coco, tmp_path):
    results = results_file(tmp_path, [("42", "two cats sleep here"), (7, "a brown dog")])
    printed = invoke("score", results, "--references", coco, "--per-image", tmp_path / "each.json")
    assert "bleu1          100.00" in printed
    assert "images         2" in printed
    each = json.loads((tmp_path / "each.json").read_text())
    assert [(image["image_id"], image["rouge_l"]) for image in each] == [(42, 100), (7, 100)]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(7, "a"), (7, "b")], "several captions for 7"),
        ([(7, "a"), (8, "b")], r"1 ids that are not in .*coco\.json: 8"),
        ([(7, "a"), (9, None)], "entry 2"),
        ([], "no captions"),
    ],
)
def test_a_bad_results_file_is_refused_by_name(coco, tmp_path, entries, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.score(results_file(tmp_path, entries), coco)


def test_lines_follow_the_order_of_a_coco_files_images(coco, tmp_path):
    (tmp_path / "out.txt").write_text("a bird\na brown dog\ntwo cats sleep here\n")
    assert mmcap.score(tmp_path / "out.txt", coco)["rouge_l"] == 100


def test_line_aligned_files_keep_their_empty_lines(tmp_path):
    texts = {"out": "\r\nb c d e\r\n\r\n", "first": "a\nb c\nx y\n\n\n", "second": "\nb c d e\n\n"}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    references = [tmp_path / "first", tmp_path / "second"]
    scores = mmcap.score(tmp_path / "out", references)
    assert (scores["images"], scores["rouge_l"]) == (3, pytest.approx(100 / 3))
    (tmp_path / "out").write_text("a\nb\n")
    with pytest.raises(MmcapError, match=r"2 lines but .* has 3 images"):
        mmcap.score(tmp_path / "out", references)


def test_an_unclear_split_or_metric_is_refused(data, tmp_path):
    (tmp_path / "out.txt").write_text("a dog\n")
    with pytest.raises(MmcapError, match=r"Pass --split: train \(600\)"):
        mmcap.score(tmp_path / "out.txt", data)
    with pytest.raises(MmcapError, match="Did you mean rouge_l"):
        mmcap.score(tmp_path / "out.txt", data, metrics="bleu4,rouge")


def test_cocos_own_files_are_read(real, tmp_path):
    results, references = (
        real / "coco" / f"captions_{name}.json"
        for name in ("val2014_fakecap_results", "val2017_full")
    )
    with pytest.raises(MmcapError, match="874 ids that are not in"):
        mmcap.score(results, references)
    known = {image["id"] for image in json.loads(references.read_text())["images"]}
    entries = [
        (r["image_id"], r["caption"])
        for r in json.loads(results.read_text())
        if r["image_id"] in known
    ]
    assert mmcap.score(results_file(tmp_path, entries), references)["images"] == 126


AWKWARD = {
    "-a.jpg": '=SUM(1), "a dog"; runs',
    "007": "",
    "b,c.jpg": "- zwei Männer",
    "d.jpg": "'+ a cat",
    "e.jpg": "@home | a\tbird",
}


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "TSV"])
def test_results_are_written_as_their_suffix_says_and_read_back(tmp_path, suffix):
    results = [{"image_id": image, "caption": text} for image, text in AWKWARD.items()]
    write_results(path := tmp_path / f"out.{suffix}", results)
    lines = path.read_text(encoding="utf-8").splitlines()
    if suffix == "json":
        assert json.loads("".join(lines)) == results
    elif suffix == "jsonl":
        assert list(map(json.loads, lines)) == results
    else:
        rows = list(csv.reader(lines, delimiter="," if suffix == "csv" else "\t"))
        assert rows[:2] == [["image_id", "caption"], ["'-a.jpg", '\'=SUM(1), "a dog"; runs']]
    assert read_results(path)[:2] == (list(AWKWARD), list(AWKWARD.values()))
    references = {image: [text + " here"] for image, text in AWKWARD.items()}
    options = {"metrics": "bleu1,cider,chrf"}
    assert mmcap.score(path, references, **options) == mmcap.score(results, references, **options)


@pytest.mark.parametrize(
    ("name", "has_extras"), [("a.csv", True), ("a.txt", True), ("a.json.gz", False)]
)
def test_a_suffix_that_cannot_hold_the_results_is_refused(tmp_path, name, has_extras):
    with pytest.raises(MmcapError, match=r"Use \.json"):
        check_results_path(tmp_path / name, has_extras)


def test_what_caption_prints_is_scored_in_its_language(tmp_path, capsys):
    rows = ["image,caption,lang", "a.jpg,a dog,en", "a.jpg,ein Hund,de", "b.jpg,eine Katze,de"]
    references = write(tmp_path / "captions.csv", rows)
    results = [
        {"image": "photos/b.jpg", "lang": "de", "caption": "eine Katze"},
        {"image": "photos/a.jpg", "lang": "de", "caption": "ein Fisch"},
    ]
    for given in (results, write(tmp_path / "out.json", results)):
        assert mmcap.score(given, references, metrics="bleu1")["bleu1"] == pytest.approx(75)
    assert "photos/b.jpg to b.jpg" in capsys.readouterr().err


def test_a_name_that_fits_two_splits_or_another_folder_is_not_guessed(tmp_path):
    rows = ["image,caption,split", "train/0.png,a dog,train", "test/0.png,a cat,test"]
    references = write(tmp_path / "captions.csv", rows)
    with pytest.raises(MmcapError, match="Pass --split"):
        mmcap.score({"0.png": "a cat"}, references)
    assert mmcap.score({"0.png": "a cat"}, references, split="test")["rouge_l"] == 100
    with pytest.raises(MmcapError, match="ids that are not in"):
        mmcap.score({"train/0.png": "a cat"}, references, split="test")


def test_coco_references_count_even_if_their_image_is_not_listed(tmp_path):
    references = {1: ["a dog runs fast"], 2: ["a cat"]}
    entries = [{"image_id": i, "caption": text} for i, own in references.items() for text in own]
    file = write(tmp_path / "coco.json", {"images": [{"id": 1}], "annotations": entries})
    results = {1: "a dog", 2: "a cat"}
    expected = Cider().compute_score(references, {i: [text] for i, text in results.items()})[0]
    assert mmcap.score(results, file)["cider"] == pytest.approx(100 * expected)


def test_captions_that_look_like_a_table_can_be_named_as_lines(tmp_path):
    lines = write(tmp_path / "lines.txt", ["photo, text", "a dog"])
    assert mmcap.score(lines, lines, format="lines")["rouge_l"] == 100
    with pytest.raises(MmcapError, match="Did you mean lines"):
        mmcap.score(lines, lines, format="line")


def test_coco_results_may_have_any_other_keys(tmp_path):
    entry = {"image_id": 7, "caption": "['a']", "model": "b", "image": {}, "split": 1}
    assert read_results(write(tmp_path / "out.json", [entry]))[:2] == ([7], ["['a']"])


def test_ids_in_a_results_file_are_never_scored_as_words(tmp_path):
    references = write(tmp_path / "captions.csv", ["image,caption", "1.jpg,a dog", "2.jpg,a cat"])
    printed = write(tmp_path / "out.txt", ["photos/2.jpg\ta cat", "photos/1.jpg\ta dog"])
    assert mmcap.score(printed, references)["rouge_l"] == 100
    assert mmcap.score(write(tmp_path / "a.csv", ["a dog", "a cat"]), references)["rouge_l"] == 100
    with pytest.raises(MmcapError, match="--results-column"):
        mmcap.score(write(tmp_path / "b.csv", ["2,a cat", "1,a dog"]), references)
    with pytest.raises(MmcapError, match=r"(?s)output: .a dog.*--results-column"):
        mmcap.score(write(tmp_path / "c.csv", ["id,output", "1,a dog"]), references)
