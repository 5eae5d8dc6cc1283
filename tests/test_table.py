import json

import pytest
from formats import write

import mmcap
from mmcap import MmcapError
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.records import ReadOptions

EXPECTED = {"a.jpg": ['A bär, "big"', "Two dogs"], "b b.jpg": ["A café; open"]}
CLEAN = 'image,caption\na.jpg,"A bär, ""big"""\na.jpg,Two dogs\nb b.jpg,A café; open\n'
TABS = 'image\tcaption\na.jpg\tA bär, "big"\na.jpg\tTwo dogs\nb b.jpg\tA café; open\n'


def records(path):
    return read_corpus("table", path, ReadOptions()).records


def captions(tmp_path, text, encoding="utf-8"):
    return {r.id: r.captions.get("en") for r in records(write(tmp_path / "t.csv", text, encoding))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        TABS,
        TABS.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        TABS.replace("\t", " | "),
        TABS.replace("image\tcaption\n", ""),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        CLEAN.replace("jpg,", "jpg, "),
        "My captions, spring\n\n" + CLEAN.replace("image,caption", " File Name ,CAPTIONS"),
        'sep=;\nImage;Caption\na.jpg;"A bär, ""big"""\na.jpg;Two dogs\nb b.jpg;"A café; open"',
        CLEAN.replace("b b.jpg", "image,caption\nb b.jpg"),
        CLEAN.replace("Two dogs", '"Two\ndogs"'),
        'id,text,image\n1,"A bär, ""big""",a.jpg\n2,Two dogs,a.jpg\n3,A café; open,b b.jpg',
        'image,caption_1,caption_2\na.jpg,"A bär, ""big""",Two dogs\nb b.jpg,A café; open',
        "\n".join(json.dumps({"Image": k, "captions": v}) for k, v in EXPECTED.items()),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, text, encoding):
    assert captions(tmp_path, text, encoding) == EXPECTED


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_stray_quotation_mark_swallows_no_row(tmp_path, delimiter):
    expected = {"1.jpg": ['"Stop it says'], "2.jpg": ['A sign saying stop"'], "3": ['"Go" it says']}
    lines = [f"{image}{delimiter}{own[0]}" for image, own in expected.items()]
    assert captions(tmp_path, [f"image{delimiter}caption", *lines]) == expected


def test_an_unquoted_comma_in_the_last_column_is_kept_and_reported(tmp_path, capsys):
    found = captions(tmp_path, "image,caption\na.jpg,Red, white,blue\nb.jpg,Plain")
    assert found == {"a.jpg": ["Red, white,blue"], "b.jpg": ["Plain"]}
    assert "line 2" in capsys.readouterr().err


def test_labels_are_normalised_and_json_numbers_stay_numbers(tmp_path):
    lines = [
        {"image_id": 7, "caption": "a dog", "lang": "English", "split": "Validation. "},
        {"image_id": 7, "caption": "ein Hund", "lang": "DE"},
    ]
    (record,) = records(write(tmp_path / "t.jsonl", list(map(json.dumps, lines))))
    assert (record.id, record.split) == (7, "val")
    assert record.captions == {"en": ["a dog"], "de": ["ein Hund"]}


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_a_json_list_reads_like_json_lines(tmp_path, name):
    rows = [{"image": image, "caption": own} for image, own in EXPECTED.items()]
    assert {r.id: r.captions["en"] for r in records(write(tmp_path / name, rows))} == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,words\nx,a dog", "no row of headings"),
        ("image,words\na.jpg,a dog", "has the columns image, words"),
        ("image,image,caption\na.jpg,b.jpg,a dog", "one column `image`"),
        ("a.jpg,0,a dog", "no row of headings"),
        ("image,caption,split\na.jpg,red, white,train", "line 2 has 4 cells under 3 headings"),
        ("image,caption\na.jpg,a dog,seen\nb.jpg,a cat,seen", "more columns than headings"),
        ("image,caption\na.jpg,a dog\n,a cat", "line 3: the image is ''"),
        ("image,caption\na.jpg,a dog\nand its ball", "line 3: expected image, caption"),
        ("image,caption,split\na.jpg,a dog,val\nb.jpg,a cat,", "line 3: b.jpg has no split"),
        ("image,caption,lang\na.jpg,a dog,en\nb.jpg,a cat,", "line 3: the language is empty"),
        ('{"image": "a", "caption": "b"}\n{"image": "a",', "line 2 is not valid JSON"),
        ('{"image": "a", "caption": 5}', "line 1: 5 is no text"),
        ('{"image": "a", "words": "a dog"}', "has the columns image, words"),
        ('{"image": "a", "caption": "\\ud800"}', "line 1 is not valid JSON"),
        ("image,caption\n", "found no images"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_cause(tmp_path, text, message):
    with pytest.raises(MmcapError, match=message):
        captions(tmp_path, text)


@pytest.mark.parametrize("name", ["references.csv", "captions.txt"])
def test_a_table_serves_as_references(tmp_path, name):
    rows = ["image,caption,language,split", "1,a dog runs,en,test", "1,ein Hund rennt,de,test"]
    rows += ["2,eine Katze,de,test", "2,ein Kater schläft,de,test", "3,ein Fisch,de,val"]
    references = write(tmp_path / name, rows, "cp1252")
    said = {2: "ein Kater schläft", 1: "ein Hund rennt"}
    results = write(tmp_path / "r.json", [{"image_id": k, "caption": v} for k, v in said.items()])
    lines = write(tmp_path / "r.txt", [said[1], said[2]])
    for file in (results, lines):
        scores = mmcap.score(file, references, lang="de", metrics=["bleu1"])
        assert (scores["bleu1"], scores["images"]) == (pytest.approx(100), 2)
