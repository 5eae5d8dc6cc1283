import json

import pytest
from formats import write, write_csv
from helpers import invoke

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.ingest.corpus import read_corpus
from mmcap.ingest.records import ReadOptions

EXPECTED = {"a.jpg": ['A bär, "big"', "Two dogs"], "b b.jpg": ["A café; open"]}
CLEAN = 'image,caption\na.jpg,"A bär, ""big"""\na.jpg,Two dogs\nb b.jpg,A café; open\n'
TABS = 'image\tcaption\na.jpg\tA bär, "big"\na.jpg\tTwo dogs\nb b.jpg\tA café; open\n'


def records(path, **options):
    return read_corpus("table", path, ReadOptions(**options)).records


def captions(tmp_path, text, encoding="utf-8"):
    file = write(tmp_path / "t.csv", text, encoding)
    found = records(file, encoding=None if encoding.startswith("utf") else encoding)
    return {record.id: record.captions.get("en") for record in found}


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
        TABS.replace("image\tcaption\n", "").replace("\t", "\t640\tseen\t"),
        '# Exported 2024\nA bär, "big"\ta.jpg\n"Two\ndogs"\ta.jpg\nA café; open\tb b.jpg',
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
        ("name,words\nx,a dog", "(?s)name: .x.*words: .a dog.*--caption-column"),
        ("image,words\na.jpg,a dog", "(?s)words: .a dog.*--caption-column"),
        ("image,image,caption\na.jpg,b.jpg,a dog", r"(?s)image \(column 2\).*--image-column"),
        ("a.jpg,a dog, running", "(?s)3: .running.*--caption-column"),
        ("image,caption,split\na.jpg,red, white,train", "line 2 has more than 3 cells"),
        ("image,caption\na.jpg,a dog,seen\nb.jpg,a cat,seen", "more columns than headings"),
        ("image,caption\na.jpg,a dog\n,a cat", "line 3: the image is ''"),
        ("image,caption\na.jpg,a dog\nand its ball", "line 3: expected image, caption"),
        ("image,caption,split\na.jpg,a dog,val\nb.jpg,a cat,", "line 3: b.jpg has no split"),
        ("image,caption,lang\na.jpg,a dog,en\nb.jpg,a cat,", "line 3: the language is empty"),
        ('{"image": "a", "caption": "b"}\n{"image": "a",', "line 2 is not valid JSON"),
        ('{"image": "a", "caption": 5}', "line 1: 5 is no text"),
        ('{"image": "a", "words": "a dog"}', "(?s)words: .a dog.*--caption-column"),
        ('{"image": "a", "caption": "\\ud800"}', "not valid JSON.*line 1"),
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
    references = write(tmp_path / name, rows, "utf-16")
    said = {2: "ein Kater schläft", 1: "ein Hund rennt"}
    results = write(tmp_path / "r.json", [{"image_id": k, "caption": v} for k, v in said.items()])
    lines = write(tmp_path / "r.txt", [said[1], said[2]])
    for file in (results, lines):
        scores = mmcap.score(file, references, lang="de", metrics=["bleu1"])
        assert (scores["bleu1"], scores["images"]) == (pytest.approx(100), 2)


@pytest.mark.parametrize(
    "cell",
    [
        "1024",
        "https://example.org/a b",
        "dog, red ball, park",
        "['dog', 'park']",
        "Ada Byron",
        "2024-01-05 10:00",
        "CC BY 4.0",
        '{"Make": "a camera maker"}',
    ],
)
def test_a_column_without_sentences_is_no_rival(tmp_path, cell):
    file = write_csv(tmp_path / "t.csv", [("image", "extra", "caption"), ("a.jpg", cell, "A dog.")])
    assert records(file)[0].captions == {"en": ["A dog."]}


@pytest.mark.parametrize(
    "other",
    [
        {"blip": "a dog"},
        {"blip": "一只狗在草地上跑"},
        {"blip": ["A dog runs home.", "A puppy in a park."]},
        {"blip": {"output": [{"words": "a dog runs"}]}},
        {"Prediction": "dog"},
        {"description": "A dog, running."},
    ],
)
def test_another_column_of_sentences_stops_the_command(tmp_path, other):
    file = write(tmp_path / "t.json", [{"image": "a.jpg", "caption": "A cat."} | other])
    with pytest.raises(MmcapError, match=rf"(?s)caption: 'A cat.*{next(iter(other))}.*--caption-"):
        records(file)
    assert records(file, caption_column="caption")[0].captions == {"en": ["A cat."]}


ROWS = [("7", "x1", "Ein Hund rennt.", "de", "A"), ("8", "x2", "A cat sits there.", "en", "B")]
HEADINGS = ("Nr", "Bild", "Was man sieht", "Sprache", "Teil")


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("t.csv", ["Meine Fotos", *map(";".join, [HEADINGS, *ROWS])], HEADINGS[1:]),
        ("t.csv", list(map(",".join, [HEADINGS, *ROWS])), (2, 3, 4, 5)),
        ("t.txt", list(map("\t".join, ROWS)), (2, 3, 4, 5)),
        ("t.txt", list(map(" ||| ".join, ROWS)), (2, 3, 4, 5)),
        ("t.json", ROWS, (2, 3, 4, 5)),
        (
            "t.json",
            {
                "data": [
                    {"a": {"b": x[1], "c": [{"d": x[2]}]}, "e.f": x[3], "g": x[4]} for x in ROWS
                ]
            },
            ("a.b", "a.c.d", "e.f", 3),
        ),
    ],
)
def test_any_table_is_read_with_its_columns_named(tmp_path, name, content, columns):
    file, roles = write(tmp_path / name, content), ("image", "caption", "language", "split")
    options = [
        x for pair in zip(roles, columns, strict=True) for x in (f"--{pair[0]}-column", pair[1])
    ]
    invoke("prepare", "table", file, *options, "--out", tmp_path / "data")
    assert [(x.name, x.ids, x.texts) for x in Store(tmp_path / "data").all_splits()] == [
        ("a", ["x1"], [{"de": ["Ein Hund rennt."]}]),
        ("b", ["x2"], [{"en": ["A cat sits there."]}]),
    ]
    printed = invoke(
        "score", write(tmp_path / "r.json", {"x2": ROWS[1][2]}), "--references", file, *options
    )
    assert "bleu4          100.00" in printed
    with pytest.raises(MmcapError, match="has no single column 'nothing'"):
        records(file, caption_column="nothing")


def test_several_columns_may_be_named_as_captions(tmp_path):
    file = write(tmp_path / "t.csv", ["image,first,second", "a.jpg,A dog.,A puppy."])
    assert records(file, caption_column="first,3")[0].captions == {"en": ["A dog.", "A puppy."]}


def test_an_id_for_each_caption_is_not_taken_for_the_image(tmp_path):
    rows = [f"{n},{n // 2}.jpg,A dog." for n in range(4)]
    file = write(tmp_path / "t.csv", ["id,Bild,caption", *rows])
    with pytest.raises(MmcapError, match=r"(?s)id: .*Bild: .*--image-column"):
        records(file)
    assert len(records(file, image_column="bild")) == 2


@pytest.mark.parametrize(
    "text", ["image,caption\na.jpg,\nb.jpg, ", '{"image": "a.jpg", "text": null}']
)
def test_a_table_without_any_caption_is_refused(tmp_path, text):
    with pytest.raises(MmcapError, match="found no caption"):
        captions(tmp_path, text)
    assert records(tmp_path / "t.csv", caption_column="none")[0].captions == {}


@pytest.mark.parametrize(
    "text", ["a b.jpg\nc.png", "Bilder\na b.jpg\nc.png", "image,width\na b.jpg,3\nc.png,4"]
)
def test_a_list_of_images_needs_no_captions(tmp_path, text):
    assert captions(tmp_path, text) == {"a b.jpg": None, "c.png": None}
