"""Files as other tools write them, through the commands.

The scores are those of pycocoevalcap and sacreBLEU on the clean sentences.
"""

import gzip
import json
import shlex
from pathlib import Path

import pytest
from helpers import spawn
from typer.testing import CliRunner

import mmcap
from mmcap import MmcapError
from mmcap.cli import app
from mmcap.data.store import Store
from mmcap.ingest.results import read_results

CASES = Path(__file__).parents[1] / "cases"
TWO_REFERENCES = {"bleu4": 67.26, "cider": 358.72}
ONE_REFERENCE = {"bleu4": 59.62, "cider": 626.06, "sacrebleu": 55.81}
SENTENCES = (CASES / "fairseq-lines/refs.txt").read_text().splitlines()


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(folder, line):
        monkeypatch.chdir(CASES / folder)
        arguments = shlex.split(line)
        arguments += ["--out", str(tmp_path / "data")] if arguments[0] == "prepare" else ["--json"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.mark.parametrize(
    ("folder", "arguments", "expected"),
    [
        *(
            ("prediction-beside-caption", f"{x} --references refs.csv", TWO_REFERENCES)
            for x in (
                "results.json --results-column generated_caption",
                "results.jsonl --results-column pred",
                "results.csv --results-column 3",
            )
        ),
        (
            "columns-as-lines",
            "output.hi --references genome-test.txt --lang hi --caption-column 7",
            {"bleu4": 100, "sacrebleu": 100},
        ),
        ("columns-as-lines", "output.en --references refs.en", ONE_REFERENCE),
        (
            "columns-as-lines",
            "output.en --references descriptions.txt --caption-column 2",
            ONE_REFERENCE,
        ),
        (
            "columns-as-lines",
            "output.hi --references genome-test.txt --lang hi --as-is",
            {"bleu4": 19.47, "cider": 47.91, "sacrebleu": 17.25},
        ),
        ("fairseq-lines", "hyp.txt --references refs.txt", ONE_REFERENCE),
        ("fairseq-lines", "generate-test.txt --references refs.txt", ONE_REFERENCE),
        ("fairseq-lines", "generate-test.txt --references generate-test.txt", ONE_REFERENCE),
        ("wmt-sgml", "system.en.sgm --references ref.en.sgm --as-is", {"sacrebleu": 84.16}),
        ("moses-escapes", "output.lc.norm.tok.en --references refs.en", {"moses_bleu": 100}),
        ("moses-escapes", "refs.en --references output.lc.norm.tok.en", {"moses_bleu": 100}),
        ("leftover-markers", "bpe.txt --references refs.txt --as-is", {"sacrebleu": 25.51}),
        ("leftover-markers", "startseq.txt --references refs.txt --as-is", {"sacrebleu": 47.43}),
        ("caption-then-url", "output.txt --references val.tsv", {"bleu4": 59.62}),
        *(
            ("hub-columns", f"results.json --references {references}", TWO_REFERENCES)
            for references in (
                "m4-coco.parquet",
                "m4-coco.parquet --caption-column sentences.raw",
                "coco --caption-column answer",
                "nocaps --caption-column annotations_captions",
                "textcaps.json --caption-column caption_str",
            )
        ),
        ("conversations", "answers.jsonl --references refs.csv", TWO_REFERENCES),
        ("conversations", "results.json --references llava.json", {"bleu4": 59.62}),
        ("crossmodal", "results.json --references captions.jsonl --lang en", TWO_REFERENCES),
    ],
)
def test_a_file_gets_the_reference_scorers_numbers(run, folder, arguments, expected):
    scores = json.loads(run(folder, f"score {arguments} --metrics {','.join(expected)}").stdout)
    assert {name: round(scores[name], 2) for name in expected} == expected


@pytest.mark.parametrize(
    ("folder", "line", "parts"),
    [
        *(
            (
                "prediction-beside-caption",
                f"score results.{suffix} --references refs.csv",
                [f"{truth}: 'A brown goat stands on a wooden", f"{output}: 'A", "--results-column"],
            )
            for suffix, truth, output in [
                ("json", "caption", "generated_caption"),
                ("jsonl", "text", "pred"),
                ("csv", "caption", "prediction"),
            ]
        ),
        ("alt-text", "prepare table site.csv", ["title: 'IMG", "alt_text: 'A", "--caption-column"]),
        (
            "columns-as-lines",
            "score output.hi --references genome-test.txt --lang hi",
            ["is a table", "7: ", "--caption-column", "--as-is"],
        ),
        (
            "columns-as-lines",
            "score output.en --references descriptions.txt",
            ["1: '4100_ab0f'", "--caption-column", "--as-is"],
        ),
        ("wmt-sgml", "score system.en.sgm --references ref.en.sgm", ["markup", "--as-is"]),
        ("wmt-sgml", "score system.txt --references ref.en.sgm", ["ref.en.sgm", "markup"]),
        *(
            ("leftover-markers", f"score {name}.txt --references refs.txt", [marker, "--as-is"])
            for name, marker in [
                ("bpe", "@@"),
                ("pieces", "▁"),
                ("start-end", "<start>"),
                ("startseq", "'startseq'"),
            ]
        ),
        ("leftover-markers", "score refs.txt --references startseq-refs.txt", ["'startseq'"]),
        ("not-utf8", "prepare table czech.csv", ["czech.csv", "--encoding", "cp1252"]),
        ("shards", "prepare table cat.tar", ["several tar files joined"]),
        ("shards", "prepare table hole.tar", ["damaged"]),
        ("shards", "prepare table gflip.tar.gz", ["damaged", "CRC"]),
        ("shards", "prepare table flip.parquet", ["damaged", "CRC"]),
        ("shards", "prepare table dupcol.parquet", ["several columns named caption"]),
        ("hub-columns", "score results.json --references coco", ["answer: [", "--caption-column"]),
        ("hub-columns", "score results.json --references textcaps.json", ["caption_str: 'A"]),
        ("annotation-exports", "prepare table label-studio.csv", ["captioning: 'A"]),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(run, folder, line, parts, tmp_path):
    with pytest.raises(MmcapError) as refusal:
        run(folder, line)
    assert [part for part in parts if part not in str(refusal.value)] == []
    assert not any(tmp_path.iterdir())


def test_a_refusal_of_parquet_ends_the_process_cleanly():
    folder = CASES / "hub-columns"
    done = spawn("score", folder / "results.json", "--references", folder / "nocaps")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.rstrip().endswith("--caption-column.")


def contents(path):
    return {
        split.name: dict(zip(split.ids, split.texts, strict=True))
        for split in Store(path).all_splits()
    }


@pytest.mark.parametrize(
    ("folder", "arguments", "expected"),
    [
        ("alt-text", "site.csv --caption-column alt_text", ["A goat on a bridge.", ..., ...]),
        ("caption-then-url", "val.tsv", [x.lower().replace(".", " .") for x in SENTENCES]),
        ("caption-then-url", "pipe.tsv", [x.lower().replace(".", " .") for x in SENTENCES]),
        ("not-utf8", "czech.csv --encoding cp1250", ["Pes běží přes řeku.", ..., ...]),
        ("annotation-exports", "label-studio.csv --caption-column captioning", SENTENCES),
        ("conversations", "llava.json", SENTENCES),
        ("conversations", "llava.json --caption-column conversations.2.value", SENTENCES),
        ("conversations", "sharegpt.json", SENTENCES),
        ("shards", "dots.tar", [...] * 6),
        ("shards", "badname.tar", [...] * 5),
    ],
)
def test_every_image_gets_its_caption(run, folder, arguments, expected, tmp_path):
    run(folder, f"prepare table {arguments} --split test")
    found = list(contents(tmp_path / "data")["test"].values())
    for texts, caption in zip(found, expected, strict=True):
        assert len(texts["en"]) == 1
        assert caption in (texts["en"][0], ...)


def test_crossmodal_has_a_column_for_each_language(run, tmp_path):
    run("crossmodal", "prepare table captions.jsonl --split test")
    assert contents(tmp_path / "data")["test"]["00a0f"] == {
        "de": ["Eine braune Ziege steht auf einer Holzbrücke"],
        "en": [SENTENCES[0], "A goat is crossing a small bridge."],
    }


@pytest.mark.parametrize(
    ("folder", "path", "expected"),
    [
        ("split-folders", "parquet", {"train": (4, 4), "val": (4, 4), "test": (4, 4)}),
        ("split-folders", "topics", {"train": (4, 4), "val": (1, 1), "test": (1, 1)}),
        ("split-folders", "images", {"train": (3, 3), "val": (1, 1), "test": (4, 4)}),
        ("no-metadata", ".", {"train": (3, 3), "test": (2, 0)}),
        ("shards", "splitdirs.tar", {"train": (4, 4), "val": (4, 4), "test": (4, 4)}),
    ],
)
def test_the_splits_of_the_source_are_kept(run, folder, path, expected, tmp_path):
    """A source without `val` has it drawn from `train`, unless all its images are one."""
    run(folder, f"prepare table {path}")
    found = contents(tmp_path / "data")
    assert {x: (len(own), sum(map(bool, own.values()))) for x, own in found.items()} == expected
    if path != "topics":
        assert all("test" in image or "evaluation" in image for image in found["test"])


def test_the_commands_say_what_they_read(run):
    said = run("annotation-exports", "prepare table label-studio.csv --caption-column 3").stderr
    assert "a table with ',' between" in said
    assert "image from column image; caption from column captioning" in said
    assert f"goat.jpg: {SENTENCES[0]!r}" in said
    said = run("conversations", "score answers.jsonl --references refs.csv").stderr
    assert "JSON Lines; image from column question_id; caption from column text" in said
    assert "goat.jpg: 'A brown goat stands on a bridge.'" in said
    assert f"goat.jpg: {SENTENCES[0]!r}" in said


@pytest.mark.parametrize("lang", ["en", "de"])
def test_multi30ks_tokenised_files_equal_their_raw_text(real, lang):
    for folder, name in [("task1", "val"), ("task1", "test_2016_flickr"), ("task2", "val")]:
        ending = lang if folder == "task1" else f"1.{lang}"
        tokens = real / f"multi30k/{folder}/tok/{name}.lc.norm.tok.{ending}"
        raw = real / f"multi30k/{folder}/raw/{name}.{ending}.gz"
        scores = mmcap.score(tokens, raw, lang=lang, metrics="moses_bleu")
        assert scores["moses_bleu"] == pytest.approx(100, abs=1e-9)


@pytest.mark.parametrize(
    ("lang", "raw", "tokens"),
    [
        (
            "fr",
            "L'homme dit « oui » à l'enfant.",
            "l&apos; homme dit &quot; oui &quot; à l&apos; enfant .",
        ),
        ("cs", "Muž drží ceduli „Stůj“ u cesty.", "muž drží ceduli &quot; stůj &quot; u cesty ."),
        ("de", "Auf dem Schild steht: „Halt.“", "auf dem schild steht : &quot; halt &quot; ."),
        ("en", "A man in a black &amp; white hat.", "a man in a black &amp; amp ; white hat ."),
    ],
)
def test_moses_output_is_not_tokenised_again(lang, raw, tokens):
    scores = mmcap.score([tokens], [[raw]], lang=lang, metrics="moses_bleu")
    assert scores["moses_bleu"] == pytest.approx(100)


def test_real_sentences_pass_for_plain_lines(real):
    files = [*real.glob("multi30k/task1/raw/*.gz"), *real.glob("multi30k/task2/raw/val.*.gz")]
    for file in files:
        lines = gzip.decompress(file.read_bytes()).decode().split("\n")[:-1]
        assert read_results(file).captions == [line.strip() for line in lines]
