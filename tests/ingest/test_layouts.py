"""Image folders, text files beside images, tars, Parquet and the layouts of JSON."""

import csv
import json
import shutil
import subprocess
import sys

import formats
import networks
import numpy as np
import pytest
from formats import photo, write, write_csv, write_parquet, write_tar
from helpers import ROOT
from numpy.testing import assert_allclose
from PIL import Image

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.inference.extract import record_named
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.matching import rows_by_image
from mmcap.ingest.records import ReadOptions, Record
from mmcap.vision.extractor import Extractor
from mmcap.vision.photos import load, upright_size

TURNED_HEIC = ROOT / "tests/vision/turned.heic"  # stored on its side, with EXIF orientation 6


def captions(path, format="table", **options):
    records = read_corpus(format, path, ReadOptions(**options)).records
    return {record.id: record.captions.get("en", []) for record in records}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights") / "backbone"
    networks.dinov2(folder)
    return folder


def features_of(source, backbone, folder):
    mmcap.extract(source, folder / "features", backbone=backbone)
    mmcap.prepare("table", source, folder / "data", features=folder / "features")
    return Store(folder / "data").arrays["image"]


@pytest.mark.parametrize("layout", [formats.webdataset, formats.parquet])
def test_packed_photographs_get_the_features_of_loose_ones(layout, backbone, tmp_path):
    loose = features_of(formats.sidecars(tmp_path / "loose"), backbone, tmp_path / "a")
    packed = features_of(layout(tmp_path / "packed"), backbone, tmp_path / "b")
    assert len(np.unique(loose, axis=0)) == len(formats.NAMES)
    assert_allclose(packed, loose, atol=2e-3)


def test_what_appears_during_extraction_is_kept(backbone, tmp_path, monkeypatch):
    photos, out, pictures = formats.sidecars(tmp_path / "in"), tmp_path / "out", Extractor._pictures
    with monkeypatch.context() as patch:
        patch.setattr(
            Extractor, "_pictures", lambda *x: write(out / "images.txt", "mine") and pictures(*x)
        )
        with pytest.raises(MmcapError, match=r"images\.txt changed while"):
            mmcap.extract(photos, out, backbone=backbone)
    assert (out / "images.txt").read_text() == "mine"
    (out / "images.txt").unlink()
    monkeypatch.delattr(Extractor, "_pictures")  # the finished work needs no photograph again
    assert mmcap.extract(photos, out, backbone=backbone)["images"] == 12


def test_parquet_rows_are_grouped_by_their_photograph(tmp_path):
    def rows(*triples):
        return [{"image": {"bytes": photo(n), "path": name}, "text": x} for n, name, x in triples]

    for name in (None, "image.png"):
        file = write_parquet(
            tmp_path / "t.parquet", rows((1, name, "a"), (2, name, "b"), (1, name, "c"))
        )
        assert list(captions(file).values()) == [["a", "c"], ["b"]]
    with_ids = [row | {"image_id": 7} for row in rows((1, None, "a"), (1, None, "b"))]
    assert captions(write_parquet(file, with_ids)) == {7: ["a", "b"]}
    with_ids[1]["image"]["bytes"] = photo(2)
    with pytest.raises(MmcapError, match="different photographs with the id 7"):
        captions(write_parquet(file, with_ids))


def test_parquet_without_photographs_is_a_plain_table(backbone, tmp_path):
    rows = [{"filename": "a.jpg", "sentences": [{"raw": "A dog.", "tokens": ["a", "dog"]}]}]
    file = write_parquet(tmp_path / "t.parquet", rows)
    assert captions(file) == {"a.jpg": ["A dog."]}
    with pytest.raises(MmcapError, match="holds no photographs"):
        mmcap.extract(file, tmp_path / "out", backbone=backbone)


def test_keys_that_repeat_across_tars_are_different_images(tmp_path):
    for number, text in enumerate(["a dog", "a cat"]):
        write_tar(tmp_path / f"{number}.tar", {"./0.jpg": photo(number), "./0.txt": text})
    assert captions(tmp_path) == {"0.tar/0.jpg": ["a dog"], "1.tar/0.jpg": ["a cat"]}


@pytest.mark.parametrize("size", [1024, 1100, 2048, 2562])
def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path, size):
    file = write_tar(tmp_path / "t.tar", {"0.txt": "a dog", "1.txt": "a cat", "2.txt": "a cow"})
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(MmcapError, match=r"t\.tar"):
        captions(file)


def test_text_files_beside_images_report_what_is_unclear(tmp_path, capsys):
    for name in ("a.jpg", "b.png", "c.jpg"):
        write(tmp_path / name, "")
    write(tmp_path / "a.txt", "a bär\r\n\r\na dog\r\n", "cp1252")
    write(tmp_path / "b.png.TXT", "ein Bär", "cp1252")
    write(tmp_path / "d.txt", "lost")
    found = captions(tmp_path, encoding="cp1252")
    assert found == {"a.jpg": ["a bär", "a dog"], "b.png": ["ein Bär"], "c.jpg": []}
    said = capsys.readouterr().err
    assert all(part in said for part in ("each line of", "d.txt", "have no caption: c.jpg"))


def test_folders_are_splits_only_if_every_image_is_in_one(tmp_path, capsys):
    for name in ("bus/a.jpg", "bus/a.txt", "train/a.jpg", "train/a.txt"):
        write(tmp_path / name, "a vehicle")
    assert [r.split for r in read_corpus("table", tmp_path, ReadOptions()).records] == [None, None]
    assert "not taken as splits" in capsys.readouterr().err


BY_ID = {"7": ["a dog", "a pup"], "9": ["a cat"]}
ROWS = [{"image_id": image, "caption": text} for image, own in BY_ID.items() for text in own]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "content",
    [
        BY_ID,
        {"7": ["a dog", "a pup"], "9": "a cat"},
        {image: [{"caption": text} for text in own] for image, own in BY_ID.items()},
        {image: [row for row in ROWS if row["image_id"] == image] for image in BY_ID},
        {image: {"caption": own} for image, own in BY_ID.items()},
        {"version": 1, "data": ROWS},
        {"results": [{"id": row["image_id"], "caption": row["caption"]} for row in ROWS]},
        {key: [row[key] for row in ROWS] for key in ROWS[0]},
        {key: {number: row[key] for number, row in enumerate(ROWS)} for key in ROWS[0]},
        {"train": ROWS[:2], "val": [], "test": ROWS[2:]},
    ],
)
def test_the_layouts_of_json_give_the_same_captions(tmp_path, content, indent):
    assert captions(write(tmp_path / "t.json", json.dumps(content, indent=indent))) == BY_ID


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"7": "a dog", "7": "a pup"}', "repeats the key 7"),
        ('{"7": 5}', "key '7': 5 is no text"),
        ('{"train": ["a.jpg"], "test": ["b.jpg"]}', r"keys train, test.*\{split: \[rows\]\}"),
        ('{"images": [{"id": 1}], "annotations": []}', "the coco format"),
        ('{"a": [{"image": "x"}], "b": [{"image": "y"}]}', "has the keys a, b"),
        ("5", "a single value"),
    ],
)
def test_json_in_another_layout_is_refused_by_its_cause(tmp_path, text, message):
    with pytest.raises(MmcapError, match=message):
        captions(write(tmp_path / "t.json", text))


TEXTS = ['A man\'s "hat", red' + ", and more" * 6, "Zwei Männer" + " und mehr" * 6]


@pytest.mark.parametrize(
    "cell", [json.dumps(TEXTS), repr(TEXTS), repr(tuple(TEXTS)), ascii(TEXTS), str(np.array(TEXTS))]
)
def test_a_list_saved_as_text_is_read_as_that_list(tmp_path, cell):
    file = write_csv(tmp_path / "t.csv", [("image", "captions"), ("a.jpg", cell)])
    assert captions(file) == {"a.jpg": TEXTS}


@pytest.mark.parametrize("cell", ["[sic] a dog", "[blurry]", '["Stop"] it says', "[12]", "('a')"])
def test_a_caption_in_brackets_stays_text(tmp_path, cell):
    file = write_csv(tmp_path / "t.csv", [("image", "caption"), ("a.jpg", cell)])
    assert captions(file) == {"a.jpg": [cell]}


@pytest.mark.parametrize("cell", ["['a dog', 'a ca", "['a' ... 'z']", "['a', nan]", r"['\ud800']"])
def test_a_broken_list_is_refused(tmp_path, cell):
    with pytest.raises(MmcapError, match=r"line 2.*looks like a list"):
        captions(write_csv(tmp_path / "t.csv", [("image", "caption"), ("a.jpg", cell)]))


@pytest.mark.parametrize("lines", [["a long report"] * 30, ["Findings:", "1, clear lungs"]])
def test_valid_csv_is_read_as_it_is_written(tmp_path, lines):
    file = write_csv(tmp_path / "t.csv", [("id", "report"), ("7", "\n".join(lines))])
    assert captions(file) == {"7": [" ".join(lines)]}


@pytest.mark.parametrize("step", [1, -1])
def test_two_stray_quotation_marks_do_not_join_two_images(tmp_path, step):
    rows = [("a.jpg", '"Stop it says'), ("b.jpg", 'It says stop"')]
    file = write(tmp_path / "t.tsv", ["\t".join(row[::step]) for row in rows])
    assert captions(file) == {"a.jpg": ['"Stop it says'], "b.jpg": ['It says stop"']}


@pytest.mark.parametrize("quoted", [False, True])
def test_kaggles_flickr30k_is_repaired_when_it_is_named_as_a_table(tmp_path, quoted):
    file = formats.kaggle30k(tmp_path) / "results.csv"
    if quoted:
        rows = [line.split("|") for line in file.read_text(encoding="utf-8").splitlines()]
        write_csv(file, rows, delimiter="|", quoting=csv.QUOTE_ALL)
    assert captions(file) == {name: [text] for name, text in formats.TEXTS.items()}


@pytest.mark.parametrize(
    ("ids", "names", "expected"),
    [
        (["beach/1.jpg"], ["/home/me/beach/1.JPG", "city/1.jpg"], [[0]]),
        (["beach/1.jpg"], [".\\beach\\1.jpg"], [[0]]),
        (["beach/1.jpg"], ["0001"], [[0]]),
        (["beach/1.jpg", "city/1.jpg"], ["1.jpg"], [[], []]),
        (["1.jpg"], ["beach/1.jpg", "city/1.jpg"], [[]]),
        (["beach/1.jpg", "beach/2.jpg"], ["1.jpg", "beach/2.jpg"], [[], [1]]),
        (["1.jpg", "2.jpg"], ["old/1.jpg", "2.jpg"], [[], [1]]),
        (["1.jpg", "2.jpg"], ["1.png", "2.jpg"], [[], [1]]),
        ([11], ["val2014/COCO_val2014_000000000011.jpg"], [[0]]),
    ],
)
def test_a_name_is_matched_only_where_it_can_mean_one_image(ids, names, expected):
    assert rows_by_image(names, [Record(image, None, {}) for image in ids]) == expected


def test_a_number_that_ends_two_file_names_gives_boxes_to_neither():
    records = list(map(record_named, ["left_1.jpg", "right_1.jpg", "left_2.jpg"]))
    assert rows_by_image(["1", "2"], records) == [[], [], [1]]


def test_heic_is_decoded_upright(tmp_path):
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[:32, :48], upright[32:] = (200, 30, 30), (20, 60, 220)
    shutil.copy(TURNED_HEIC, tmp_path / "a.HEIC")
    assert upright_size(tmp_path / "a.HEIC") == (96, 64)
    assert np.abs(np.float32(load(tmp_path / "a.HEIC", 224)) - upright).mean() < 6


def run_python(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_reading_photographs_changes_no_setting_of_the_process(tmp_path):
    Image.new("1", (10_000, 10_000)).save(tmp_path / "large.png")
    shutil.copy(TURNED_HEIC, tmp_path / "a.heic")
    program = """
import sys, warnings, pathlib, numpy
from PIL import Image
Image.init()
warnings.simplefilter("error", Image.DecompressionBombWarning)
settings = lambda: (list(warnings.filters), Image.MAX_IMAGE_PIXELS, dict(Image.OPEN))
before = settings()
from mmcap.vision.photos import load, upright_size
assert upright_size(pathlib.Path(sys.argv[1], "large.png")) == (10_000, 10_000)
assert load(pathlib.Path(sys.argv[1], "a.heic"), 9).size == (96, 64)
assert settings() == before
"""
    run_python(program, tmp_path)


def test_tfds_leaves_the_loggers_as_they_were(data, tmp_path):
    pytest.importorskip("tensorflow_datasets")
    program = """
import logging, sys, absl.logging, mmcap
settings = lambda: (list(logging.root.handlers), logging.getLogger("absl").level)
before = settings()
mmcap.to_tfds(sys.argv[1], sys.argv[2] + "/tfds")
mmcap.prepare("tfds", sys.argv[2] + "/tfds", sys.argv[2] + "/back")
assert settings() == before
"""
    run_python(program, data, tmp_path)


@pytest.mark.parametrize("encoding", [None, "cp1254"])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, encoding):
    text = "廊躲拣焊" * 40  # rare characters, which look less like language than their mojibake
    rows = [
        {"image": "a.jpg", "caption": text},
        *({"image": n, "caption": "A tin."} for n in range(9)),
    ]
    file = write(tmp_path / "t.json", json.dumps(rows, ensure_ascii=False))
    assert captions(file, encoding=encoding)["a.jpg"] == [text]


@pytest.mark.parametrize("row", [{"image": "a.jpg"}, {"image": "a.jpg", "caption": None}])
def test_a_row_without_a_caption_is_reported(tmp_path, capsys, row):
    file = write(tmp_path / "t.json", [{"image": "a.jpg", "caption": "a dog"}, row])
    assert captions(file) == {"a.jpg": ["a dog"]}
    assert "1 rows or images have no caption: a.jpg" in capsys.readouterr().err


def test_no_file_of_a_tar_is_passed_over_without_a_word(tmp_path, capsys):
    members = {"0.jpg": "", "0.txt": "a dog", "0.mask.png": "", "1.jpg": "", "1.en.txt": "a cat"}
    file = write_tar(
        tmp_path / "t.tar", members | {"2.dcm": "", "3.txt": "a cow", "info.json": '{"by": "me"}'}
    )
    assert captions(file) == {"t.tar/0.jpg": ["a dog"], "t.tar/1.jpg": [], "t.tar/3": ["a cow"]}
    assert "t.tar/0.mask.png, t.tar/1.en.txt, t.tar/2.dcm and 1 more" in capsys.readouterr().err
    with pytest.raises(MmcapError, match="found no caption"):
        captions(write_tar(file, {"1.jpg": "", "1.cls": "7"}))
    assert captions(write_tar(file, {"1.jpg": ""})) == {"t.tar/1.jpg": []}


def test_a_samples_json_follows_the_rules_of_a_table(tmp_path):
    fields = {"caption": "a dog", "url": "http://example.org/a", "llava": "A dog runs home."}
    file = write_tar(tmp_path / "t.tar", {"0.jpg": "", "0.json": json.dumps(fields)})
    with pytest.raises(MmcapError, match=r"(?s)caption: .*llava: "):
        captions(file)
    assert captions(file, caption_column="llava") == {"t.tar/0.jpg": ["A dog runs home."]}
