import gzip
import json
import subprocess

import numpy as np
import pytest
import sacrebleu
from helpers import STAND_IN_SPICE, fake_java, needs_java, spawn
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

import mmcap
from mmcap import MmcapError
from mmcap.metrics.java import packaged
from mmcap.metrics.references import ReferenceSet, ScoringOptions
from mmcap.metrics.registry import METRICS
from mmcap.metrics.scoring import DEFAULT, score_captions
from mmcap.metrics.significance import p_value

CAPTIONS = ["the dog runs in the snow", "a cat sleeps", "", "two men are playing a game of ball"]
RAW = [
    ["the dog runs in the snow"],
    [f"a {word} cat sleeps on the bed" for word in ("big", "red", "small", "old", "fat")],
    ["a bird sings"] * 7,
    ["two men play a game", "men playing with the balls"],
]


def reducer(name, lang):
    return lambda totals: METRICS[name].reduce(totals, lang)


def scores_of(captions, raw, names=DEFAULT, lang="en", **options):
    references = ReferenceSet(range(len(raw)), raw, lang, ScoringOptions(**options))
    return score_captions(captions, references, names).scores()


def by_pycocoevalcap(captions, raw):
    both = dict(enumerate(raw)), {n: [caption] for n, caption in enumerate(captions)}
    values = [*Bleu(4).compute_score(*both, verbose=0)[0]]
    values += [scorer().compute_score(*both)[0] for scorer in (Rouge, Cider)]
    return {name: 100 * value for name, value in zip(DEFAULT, values, strict=True)}


def test_uneven_references_and_an_empty_caption_score_as_in_pycocoevalcap():
    scores = scores_of(CAPTIONS, RAW)
    assert {name: scores[name] for name in DEFAULT} == pytest.approx(
        by_pycocoevalcap(CAPTIONS, RAW)
    )
    assert scores["images"] == 4
    assert "refs:1-7" in scores["signature"]
    assert "scale:100" in scores["signature"]


@pytest.mark.parametrize("images", [5, 7])
def test_sacrebleu_gets_its_references_the_right_way_round(images):
    random = np.random.default_rng(0)
    text = [[" ".join(random.choice(list("abcd"), 9)) for _ in range(6)] for _ in range(images)]
    captions, streams = [row[0] for row in text], list(zip(*text, strict=True))[1:]
    scores = scores_of(captions, [row[1:] for row in text], ["sacrebleu", "chrf"])
    assert scores["sacrebleu"] == pytest.approx(sacrebleu.corpus_bleu(captions, streams).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(captions, streams).score)


def test_missing_references_do_not_lift_the_brevity_penalty():
    raw = [["a b c d e f g h i j"], ["a b c d e f g h i j"] * 2]
    assert scores_of(["a b c d"] * 2, raw, ["sacrebleu"])["sacrebleu"] == pytest.approx(
        100 * np.exp(-1.5)
    )


def test_cider_of_one_image_is_undefined_unless_frequencies_are_given():
    alone = scores_of(CAPTIONS[:1], RAW[:1])
    assert alone["cider"] is None
    assert "undefined" in alone["cider_error"]
    assert alone["bleu4"] == pytest.approx(100)
    assert scores_of(CAPTIONS[:1], RAW[:1], idf=RAW)["cider"] == pytest.approx(1000)


def test_an_image_without_a_real_reference_is_refused():
    with pytest.raises(MmcapError, match="no reference of 1 has any words"):
        scores_of(["a", ""], [["a"], ["..."]])


def third_against_the_rest(real, lang):
    files = [real / f"multi30k/task2/raw/test_2016.{n}.{lang}.gz" for n in (3, 1, 2, 4, 5)]
    return files[0], files[1:]


@needs_java
@pytest.mark.parametrize(
    ("lang", "published", "lowercased"),
    [
        (
            "en",
            {"bleu4": 20.58, "rouge_l": 47.11, "cider": 74.17, "meteor": 23.94, "sacrebleu": 20.63},
            21.24,
        ),
        (
            "de",
            {"bleu4": 12.56, "rouge_l": 39.63, "cider": 49.60, "meteor": 29.71, "sacrebleu": 11.26},
            12.71,
        ),
    ],
)
def test_real_captions_get_the_reference_scorers_values(
    real, monkeypatch, lang, published, lowercased
):
    files = third_against_the_rest(real, lang)
    with monkeypatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
        scores = mmcap.score(*files, lang=lang, metrics=[*DEFAULT, "meteor", "sacrebleu"])
    assert {name: scores[name] for name in published} == pytest.approx(published, abs=0.01)
    assert ("no-paraphrases" in scores["signature"]) == (lang == "de")
    caseless = mmcap.score(*files, lang=lang, metrics=["sacrebleu"], lowercase=True)
    assert caseless["sacrebleu"] == pytest.approx(lowercased, abs=0.01)

    columns = [gzip.decompress(f.read_bytes()).decode().splitlines() for f in (files[0], *files[1])]
    rows = {
        n: [{"caption": text} for text in row] for n, row in enumerate(zip(*columns, strict=True))
    }
    tokens = list(PTBTokenizer().tokenize(rows).values())
    expected = by_pycocoevalcap([row[0] for row in tokens], [row[1:] for row in tokens])
    assert {name: scores[name] for name in DEFAULT} == pytest.approx(expected, abs=0.01)


def test_moses_bleu_splits_text_as_multi30k_was_split(real):
    raw = (
        gzip.decompress((real / "multi30k/task1/raw/val.de.gz").read_bytes()).decode().splitlines()
    )
    tokens = (real / "multi30k/task1/tok/val.lc.norm.tok.de").read_text().splitlines()
    # Each reference is scored against the one after it.
    expected = sacrebleu.corpus_bleu(tokens[1:], [tokens[:-1]], tokenize="none", force=True).score
    scores = scores_of(raw[1:], [[text] for text in raw[:-1]], ["moses_bleu"], "de")
    assert scores["moses_bleu"] == pytest.approx(expected, rel=1e-3)


@needs_java
@pytest.mark.parametrize("lang", ["en", "de", "fr", "cs", "es", "ru", "other"])
def test_meteor_from_counts_equals_the_jars_own_score(lang, tmp_path):
    table = tmp_path / "my table.gz"
    table.write_bytes(gzip.compress(b"0.5\nsleeps\nnaps\n0.5\nnaps\nsleeps\n"))
    captions = [
        "le chat de la ville und der hund",
        "the cat naps on beds",
        "los gatos chats katzen кошки a je",
        "x",
    ]
    raw = [captions[0], "on the bed a cat sleeps now", "je a кошка katze chat gato de los и", "y"]
    for name, lines in (("captions", captions), ("raw", raw)):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    options = ["-lower"] if lang == "other" else ["-norm", "-a", table]
    program = ["java", "-Dfile.encoding=UTF-8", "-jar", packaged("meteor/meteor-1.5.jar")]
    report = subprocess.run(
        [*program, "captions", "raw", "-l", lang, *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    expected = [100 * float(line.split()[-1]) for line in report.splitlines() if "score:" in line]
    references = ReferenceSet(
        range(4), [[text] for text in raw], lang, ScoringOptions(paraphrases=table)
    )
    sheet = score_captions(captions, references, ["meteor"])
    found = [row["meteor"] for row in (*sheet.per_image(captions), sheet.scores())]
    assert found == pytest.approx(expected, abs=1e-9)


@needs_java
def test_line_breaks_and_pipes_do_not_move_captions_to_other_images():
    names = ["meteor", "bleu4", "cider"]
    messy = scores_of(
        ["ein\r\nhund", "", "a ||| b"],
        [["ein hund\nläuft"], ["x\u2028y"], ["a ||| c"]],
        names,
        "de",
    )
    clean = scores_of(
        ["ein hund", "", "a | | | b"], [["ein hund läuft"], ["x y"], ["a | | | c"]], names, "de"
    )
    assert messy == clean
    assert messy["meteor"] > 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("sys.exit('Could not reserve heap')", "Could not reserve heap"),
        ("print('?')", "0 of 4 images"),
    ],
)
def test_a_broken_java_fails_meteor_alone(tmp_path, monkeypatch, body, cause):
    monkeypatch.setenv("MMCAP_JAVA", fake_java(tmp_path, body))
    scores = scores_of(CAPTIONS, RAW, ["meteor", "bleu1"])
    assert scores["meteor"] is None
    assert cause in scores["meteor_error"]
    assert scores["bleu1"] > 0


def test_with_java_hidden_the_command_prints_the_rest_and_names_the_cause(tmp_path):
    (file := tmp_path / "captions.txt").write_text("a dog runs fast\nthe cat sleeps well\n")
    done = spawn(
        "score", file, "--references", file, "--metrics", "meteor,rouge_l", "--json", PATH=""
    )
    scores = json.loads(done.stdout)
    assert (scores["meteor"], scores["rouge_l"], done.returncode) == (None, 100, 1)
    assert done.stderr.splitlines()[-1].startswith("error: meteor failed: METEOR needs Java")


@pytest.mark.parametrize(
    ("version", "jars", "lang", "cause"),
    [
        ("1.8.0_101", True, "en", None),
        ("17.0.15", True, "en", "Java 8 to 14"),
        ("1.8.0_101", False, "en", "MMCAP_CORENLP"),
        ("1.8.0_101", True, "de", "English only"),
    ],
)
def test_spice_against_a_stand_in(tmp_path, monkeypatch, version, jars, lang, cause):
    monkeypatch.setenv("MMCAP_SPICE_JAVA", fake_java(tmp_path, STAND_IN_SPICE.format(version)))
    monkeypatch.setenv("MMCAP_CORENLP", str(tmp_path))
    for name in ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar") if jars else ():
        (tmp_path / name).touch()
    report = score_captions(CAPTIONS, ReferenceSet(range(4), RAW, lang), ["spice", "cider"])
    assert report.scores()["cider"] > 0
    if cause:
        assert cause in report.failures["spice"]
    else:
        assert [x["spice"] for x in report.per_image(CAPTIONS)] == pytest.approx([10, 50, 70, 20])


@pytest.mark.parametrize("name", sorted(METRICS.keys() - {"meteor", "spice"}))
def test_stored_statistics_give_the_score_again(name):
    options = ScoringOptions(instances={str(image): set() for image in range(4)})
    sheet = score_captions(CAPTIONS, ReferenceSet(range(4), RAW, "en", options), [name])
    found = sheet.statistics[name]
    totals = np.broadcast_to(found.rows.sum(axis=0), (2, 3, found.rows.shape[1]))
    assert reducer(name, "en")(totals) == pytest.approx(np.full((2, 3), sheet.scores()[name]))


def bleu_statistics(random, skill):
    """Three seeds of a system on images of differing difficulty, which all systems share."""
    counts = 12 - np.arange(4)
    matches = random.binomial(counts, skill[:, None] ** np.arange(1, 5), (3, len(skill), 4))
    lengths = np.broadcast_to([12, 13], (*matches.shape[:2], 2))
    return np.concatenate([lengths, matches, np.broadcast_to(counts, matches.shape)], 2).astype(
        float
    )


def test_equal_systems_are_told_apart_one_time_in_twenty():
    random, bleu = np.random.default_rng(0), reducer("bleu4", "en")
    skill = random.uniform(0.3, 0.8, 40)
    values = [
        p_value(bleu_statistics(random, skill), bleu_statistics(random, skill), bleu, 199, seed)
        for seed in range(2000)
    ]
    assert np.mean(np.array(values) <= 0.05) == pytest.approx(0.05, abs=0.015)  # 3 standard errors
    better, usual = bleu_statistics(random, skill + 0.1), bleu_statistics(random, skill)
    assert p_value(better, usual, bleu) == 1 / 10_001
    assert p_value(usual, usual, bleu) == 1


def test_the_p_value_approaches_the_exact_one():
    first = np.array([[[1.0, 1], [1, 1], [1, 1]]])
    # Of the 8 ways to swap three images, only none and all keep the whole gap.
    assert p_value(first, first * [0, 1], reducer("cider", "en")) == pytest.approx(2 / 8, abs=0.015)


def test_captions_that_end_in_mid_phrase_are_counted():
    captions = ["A dog runs.", "A dog sits on a", "", "A man with his ."]
    english = ReferenceSet(range(4), [["a dog"]] * 4, "en")
    assert score_captions(captions, english, ["mid_phrase"]).scores()["mid_phrase"] == 75
    german = ReferenceSet(range(2), [["ein Hund"]] * 2, "de")
    assert (
        score_captions(["Er sieht zu.", "Er und"], german, ["mid_phrase"]).scores()["mid_phrase"]
        == 50
    )
