"""Files that people bring. The scores are those of pycocoevalcap, called without mmcap."""

import json
from pathlib import Path

import networks
import numpy as np
import pytest
from helpers import invoke
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture
def prepare(tmp_path):
    def prepare(path, format="table", **options):
        mmcap.prepare(format, CASES / path, tmp_path / "data", overwrite=True, **options)
        return Store(tmp_path / "data")

    return prepare


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights") / "backbone"
    networks.dinov2(folder)
    return folder


def score(folder, results, references, **options):
    scores = mmcap.score(CASES / folder / results, CASES / folder / references, **options)
    return round(scores["bleu4"], 2), round(scores["cider"], 2), scores["images"]


def captions(data, lang="en"):
    return {
        image: texts.get(lang, [])
        for split in data.all_splits()
        for image, texts in zip(split.ids, split.texts, strict=True)
    }


def test_the_encoding_applies_to_the_files_that_are_not_unicode():
    folder = CASES / "legacy-encoding"
    command = ["score", folder / "turkish.json", "--references", folder / "turkish-cp1254.csv"]
    printed = invoke(*command, "--lang", "tr", "--encoding", "cp1254", "--json")
    assert json.loads(printed)["bleu4"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "encoding", "lang"),
    [
        ("czech.csv", "Windows-1250", "cs"),
        ("arabic-cp1256.csv", "cp1256", "ar"),
        ("chinese-gbk.csv", "GBK", "zh"),
    ],
)
def test_a_named_encoding_is_read_without_a_warning(prepare, capsys, name, encoding, lang):
    lines = (CASES / "legacy-encoding" / name).read_text(encoding).splitlines()[1:]
    expected = {line.split(",")[0]: [line.split(",")[1]] for line in lines}
    data = prepare(f"legacy-encoding/{name}", encoding=encoding, lang=lang)
    assert captions(data, lang) == expected
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("chinese-gbk.csv", None, r"chinese-gbk\.csv.*--encoding"),
        ("badbyte.csv", "utf-8", r"badbyte\.csv is not utf-8 text"),
        ("badbyte.csv", None, r"badbyte\.csv is not UTF-8.*--encoding.*Excel.*cp1252"),
        ("czech.csv", "czech", "unknown encoding 'czech'"),
        ("czech.csv", "base64", "unknown encoding 'base64'"),
    ],
)
def test_text_that_cannot_be_decoded_is_refused(prepare, name, encoding, message):
    with pytest.raises(MmcapError, match=message):
        prepare(f"legacy-encoding/{name}", encoding=encoding)


@pytest.mark.parametrize("name", ["python.csv", "json.csv", "control.jsonl"])
def test_a_list_in_a_cell_holds_several_references(name):
    assert score("list-in-cell", "results.json", name) == (100, 346.08, 3)


def test_vizwiz_leaves_out_rejected_and_precanned_captions(prepare, capsys):
    assert score("vizwiz-flags", "results.json", "val.json") == (0, 72.01, 3)
    said = capsys.readouterr().err
    assert "7 captions" in said
    assert "1 images" in said
    found = captions(prepare("vizwiz-flags/val.json", "coco"))
    assert {image: len(texts) for image, texts in found.items()} == {1: 2, 2: 1, 3: 0, 4: 2}


def test_an_image_never_gets_the_features_of_its_namesake_in_another_folder(prepare):
    folder = CASES / "two-folders"
    with pytest.raises(MmcapError, match=r"no features for 1 of 2 images: beach/0001\.jpg"):
        prepare("two-folders/c.csv", features=folder / "f.npy", split="train")
    files = {"features": "f3.npy", "feature_ids": "images3.txt", "objects": "o.npz"}
    data = prepare("two-folders/c.csv", split="train", **{k: folder / v for k, v in files.items()})
    assert np.diff(data.arrays["object_offsets"]).tolist() == [0, 1]
    with pytest.raises(MmcapError, match="no features for 2 of 2 images"):
        prepare("imagefolder/test.csv", features=CASES / "imagefolder/only-train/features.npy")


def test_a_hugging_face_image_folder_keeps_its_splits(prepare, backbone, tmp_path):
    mmcap.extract(CASES / "imagefolder/data", tmp_path / "features", backbone=backbone)
    data = prepare("imagefolder/data", features=tmp_path / "features")
    assert data.split("test").ids == ["test/0.png", "test/1.png"]
    assert data.split("test").captions("en") == [["A blue square."], ["A yellow square."]]
    assert data.split("train").ids == ["train/0.png", "train/1.png"]
    names = (tmp_path / "features/images.txt").read_text().split()
    rows = [names.index(image) for image in captions(data)]
    assert_array_equal(data.arrays["image"], np.load(tmp_path / "features/features.npy")[rows])


@pytest.mark.parametrize(("path", "folder"), [("photos", ""), ("open_clip.csv", "photos/")])
def test_text_files_beside_images_and_open_clip_tables_are_read(prepare, path, folder):
    colours = ["red", "green", "blue", "yellow"]
    expected = {f"{folder}{n}.png": [f"A {colour} square."] for n, colour in enumerate(colours)}
    assert captions(prepare(f"sidecars/{path}")) == expected


@pytest.mark.parametrize("references", ["test.json", "train.json"])
@pytest.mark.parametrize("results", ["by-name.json", "results.json"])
def test_blips_json_is_matched_by_file_name_or_coco_id(results, references):
    assert score("blip-json", results, references) == (100, 346.08, 3)


def test_coco_json_may_list_an_image_once_for_each_caption(tmp_path):
    file = CASES / "chinese-no-spaces/images-repeated.json"
    printed = invoke("prepare", "coco", file, "--lang", "zh", "--out", tmp_path / "data")
    assert printed.splitlines()[0] == "4 images, 8 captions"


def test_captions_by_id_score_as_lines_do():
    by_id = score("xray-reports", "out.json", "refs.json")
    assert by_id == score("xray-reports", "out.txt", "refs.txt")
    assert by_id[0] == 50.09


def test_rows_by_split_are_read(prepare):
    data = prepare("xray-reports/annotation.json")
    assert {split.name: split.ids for split in data.all_splits()} == {
        "train": ["0"],
        "val": ["1"],
        "test": ["2"],
    }
    assert captions(data) == json.loads((CASES / "xray-reports/refs.json").read_text())


def test_heic_and_deep_images_are_read(backbone, tmp_path):
    done = mmcap.extract(CASES / "photo-formats", tmp_path / "features", backbone=backbone)
    assert (done["images"], done["failed"]) == (3, {})


def test_the_tokenizer_none_keeps_the_full_stops_of_reports():
    folder = CASES / "xray-reports"
    command = ["score", folder / "out.json", "--references", folder / "refs.json", "--json"]
    scores = json.loads(invoke(*command, "--tokenizer", "none"))
    assert (round(scores["bleu4"], 2), round(scores["cider"], 2)) == (61.03, 507.24)
