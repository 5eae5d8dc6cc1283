"""Scores in any language, against pycocoevalcap and sacreBLEU called directly."""

import subprocess
import unicodedata
from pathlib import Path

import pytest
import sacrebleu
from helpers import needs_java
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from mmcap import MmcapError
from mmcap.metrics import score
from mmcap.metrics.java import packaged


def lines(name):
    return (Path(__file__).parents[1] / "languages" / name).read_text(encoding="utf-8").splitlines()


CHINESE = lines("chinese-no-spaces/close.txt"), lines("chinese-no-spaces/refs.txt")
JAPANESE = (
    ["黒い犬がボールを追いかけている。", "子どもたちが「公園」で遊ぶ。"],
    ["白い犬がボールを追いかけています。", "子どもが公園で遊んでいる。"],
)
THAI = (
    ["สุนัขสีดำวิ่งบนหญ้า", "เด็กสองคนเล่นน้ำ"],
    ["สุนัขสีขาววิ่งบนสนามหญ้า", "เด็กสามคนเล่นน้ำ"],
)
KOREAN = (
    ["검은 개가 잔디 위를 달린다.", "두 아이가 강가에서 논다."],
    ["검은 개는 잔디 위에서 달린다.", "두 아이가 바닷가에서 논다."],
)
HINDI = lines("native-punctuation/hi.same.txt"), lines("native-punctuation/hi.refs.txt")
TURKISH = lines("turkish-case/lower.txt"), lines("turkish-case/refs.txt")
REPORTS = lines("xray-reports/out.txt"), lines("xray-reports/refs.txt")
ENGLISH = ["a dog runs on the grass", "a cat"], ["A dog runs on the sand.", "A cat sleeps."]
COCO = ["bleu4", "rouge_l", "cider"]


def characters(texts):
    return [" ".join(x for x in text if unicodedata.category(x)[0] not in "PZ") for text in texts]


def by_pycocoevalcap(captions, references):
    both = [{n: [text] for n, text in enumerate(texts)} for texts in (references, captions)]
    values = [Bleu(4).compute_score(*both, verbose=0)[0][3]]
    values += [scorer().compute_score(*both)[0] for scorer in (Rouge, Cider)]
    return pytest.approx([100 * value for value in values])


def values(captions, references, names=COCO, **options):
    scores = score(captions, references, metrics=names, **options)
    return [scores[name] for name in names]


@pytest.mark.parametrize("lang", ["zh", "zh-TW", "zh_Hans", "zho", "yue"])
@pytest.mark.parametrize(
    ("file", "expected"),
    [("close", [81.82, 81.90, 816.68]), ("unrelated", [0.33, 0, 0]), ("refs", [100, 100, 1000])],
)
def test_chinese_is_scored_on_characters(lang, file, expected):
    captions = lines(f"chinese-no-spaces/{file}.txt")
    found = values(captions, CHINESE[1], ["sacrebleu", "bleu4", "cider"], lang=lang)
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("lang", "texts"), [("zh", CHINESE), ("ja", JAPANESE), ("th", THAI)])
def test_scripts_without_spaces_score_alike_segmented_or_not(lang, texts):
    captions, references = texts
    segmented = [" ".join(text[n : n + 3] for n in range(0, len(text), 3)) for text in captions]
    expected = by_pycocoevalcap(characters(captions), characters(references))
    assert values(captions, references, lang=lang) == expected
    assert values(segmented, references, lang=lang) == expected
    names = ["sacrebleu", "chrf"]
    assert values(segmented, references, names, lang=lang) == values(*texts, names, lang=lang)


@pytest.mark.parametrize(
    ("lang", "texts", "theirs"),
    [
        ("zh", CHINESE, "zh"),
        ("ja", JAPANESE, "char"),
        ("th", THAI, "char"),
        ("ko", KOREAN, "char"),
        ("hi", HINDI, "13a"),
    ],
)
def test_sacrebleu_is_told_the_language(lang, texts, theirs):
    scores = score(*texts, lang=lang, metrics="sacrebleu")
    expected = sacrebleu.corpus_bleu(texts[0], [texts[1]], tokenize=theirs).score
    assert scores["sacrebleu"] == pytest.approx(expected)
    assert f"tok={theirs}," in scores["signature"]


@pytest.mark.parametrize(
    ("captions", "references", "expected"),
    [
        ("hi.same", "hi.refs", 100),
        ("ar.same", "ar.refs", 100),
        ("ar.latin-comma", "ar.refs", 100),
        ("hi.vowels", "hi.plain", 81.54),
    ],
)
def test_a_script_loses_its_own_punctuation_and_keeps_its_vowels(captions, references, expected):
    texts = [lines(f"native-punctuation/{name}.txt") for name in (captions, references)]
    assert values(*texts, ["bleu4"], lang=captions[:2]) == pytest.approx([expected], abs=0.005)


def test_a_joiner_stays_inside_its_word():
    captions = ["سگ روی چمن سبز می\u200cدود", "بچه\u200cها در پارک بزرگ بازی می\u200cکنند"]
    references = ["سگ روی چمن سبز می\u200cخوابد", "بچه\u200cها در پارک بزرگ بازی می\u200cکردند"]
    assert values(captions, references, lang="fa") == by_pycocoevalcap(captions, references)


@pytest.mark.parametrize("lang", ["tr", "tr-TR", "az"])
def test_turkish_is_lower_cased_by_its_own_rules(lang):
    names = ["bleu4", "rouge_l", "sacrebleu", "chrf", "moses_bleu"]
    assert values(*TURKISH, names, lang=lang, lowercase=True) == pytest.approx([100] * 5)
    assert values(*TURKISH, ["bleu4"], lang=lang) == pytest.approx([100])


def test_ptb_still_gives_the_released_scores():
    for lang, texts, released in (("tr", TURKISH, 66.87), ("hi", HINDI, 88.25)):
        found = values(*texts, ["bleu4"], lang=lang, tokenizer="ptb")
        assert found == pytest.approx([released], abs=0.005)


def test_without_a_tokeniser_full_stops_count():
    assert values(*REPORTS, ["bleu4"]) == pytest.approx([50.09], abs=0.005)
    found = values(*REPORTS, ["bleu4", "cider"], tokenizer="none")
    assert found == pytest.approx([61.03, 507.24], abs=0.005)
    assert values(*REPORTS, tokenizer="none") == by_pycocoevalcap(*REPORTS)


def test_without_a_tokeniser_case_counts_unless_it_is_turned_off(capsys):
    assert values(*ENGLISH, tokenizer="none") == by_pycocoevalcap(*ENGLISH)
    assert "--lowercase" in capsys.readouterr().err
    scores = score(*ENGLISH, tokenizer="none", lowercase=True)
    lowered = [text.lower() for text in ENGLISH[1]]
    assert [scores[name] for name in COCO] == by_pycocoevalcap(ENGLISH[0], lowered)
    assert "|tok:none,lowercase|" in scores["signature"]


def test_cider_splits_its_other_documents_like_the_references():
    assert values(*CHINESE, ["cider"], lang="zh", idf=CHINESE[1]) == pytest.approx(
        [816.68], abs=0.005
    )


@needs_java
def test_meteor_reads_the_chosen_tokens(tmp_path):
    for name, texts in zip("ab", CHINESE, strict=True):
        (tmp_path / name).write_text("\n".join(characters(texts)) + "\n", encoding="utf-8")
    jar = ["java", "-Dfile.encoding=UTF-8", "-jar", packaged("meteor/meteor-1.5.jar")]
    report = subprocess.check_output([*jar, "a", "b", "-l", "other", "-lower"], cwd=tmp_path)
    assert values(*CHINESE, ["meteor"], lang="zh") == pytest.approx(
        [100 * float(report.split()[-1])]
    )


@needs_java
def test_meteor_refuses_its_own_separator_in_untokenised_text():
    scores = score(["a b", "c"], ["a ||| b", "c"], lang="de", metrics="meteor", tokenizer="none")
    assert scores["meteor"] is None
    assert "|||" in scores["meteor_error"]


@pytest.mark.parametrize(
    ("name", "texts", "options", "cause"),
    [
        ("moses_bleu", CHINESE, {"lang": "zh"}, "char"),
        ("moses_bleu", CHINESE, {"lang": "zh", "tokenizer": "ptb"}, "without spaces"),
        ("moses_bleu", REPORTS, {"tokenizer": "none"}, "none"),
        ("moses_bleu", (["می\u200cدود"], ["می\u200cدود"]), {"lang": "fa"}, "joiner"),
        ("mid_phrase", CHINESE, {"lang": "zh"}, "en, de only"),
    ],
)
def test_a_metric_that_cannot_follow_the_choice_refuses(name, texts, options, cause):
    scores = score(*texts, metrics=[name, "bleu1"], **options)
    assert scores[name] is None
    assert cause in scores[f"{name}_error"]
    assert [scores["bleu1"]] == values(*texts, ["bleu1"], **options)


@pytest.mark.parametrize("tokenizer", ["ptb", "unicode", "none"])
def test_a_full_stop_does_not_hide_an_ending_in_mid_phrase(tokenizer):
    captions = ["A dog sits on a .", "A dog runs ."]
    assert values(captions, captions, ["mid_phrase"], tokenizer=tokenizer) == [50]


@pytest.mark.parametrize(
    ("lang", "texts", "name"),
    [
        ("en", ENGLISH, "ptb"),
        ("de-CH", ENGLISH, "ptb"),
        ("fr", ENGLISH, "unicode"),
        ("zh-Latn", ENGLISH, "unicode"),
        ("zh", CHINESE, "char"),
        ("ja", JAPANESE, "char"),
        ("th", THAI, "char"),
        ("ko", KOREAN, "unicode"),
        ("hi", HINDI, "unicode"),
        ("tr", TURKISH, "unicode"),
    ],
)
def test_the_signature_names_the_default_and_nothing_is_warned_of(lang, texts, name, capsys):
    assert f"|tok:{name}|" in score(*texts, lang=lang)["signature"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("texts", "options", "advice"),
    [
        (CHINESE, {}, "--lang zh"),
        (CHINESE, {"lang": "cn"}, "--lang zh"),
        (JAPANESE, {}, "--lang ja"),
        (THAI, {"lang": "fr"}, "--lang th"),
        (HINDI, {}, "--lang"),
        (TURKISH, {}, "--lang tr"),
    ],
)
def test_text_that_the_default_tokeniser_cannot_split_is_refused(texts, options, advice):
    with pytest.raises(MmcapError, match=advice):
        score(*texts, **options)


@pytest.mark.parametrize(
    ("texts", "options", "advice"),
    [
        (CHINESE, {"tokenizer": "ptb"}, "--lang zh"),
        (CHINESE, {"tokenizer": "char"}, "--lang zh"),
        (CHINESE, {"lang": "zh", "tokenizer": "ptb"}, "char"),
        (CHINESE, {"lang": "zh", "tokenizer": "none"}, "char"),
        (JAPANESE, {"lang": "zh"}, "--lang ja"),
        (KOREAN, {"lang": "fr"}, "--lang ko"),
        (HINDI, {"lang": "hi", "tokenizer": "ptb"}, "unicode"),
        (TURKISH, {"lang": "tr", "tokenizer": "ptb"}, "unicode"),
        (ENGLISH, {"lang": "zh"}, "--lang"),
        (ENGLISH, {"tokenizer": "char"}, "words whole"),
    ],
)
def test_the_wrong_language_or_tokeniser_draws_one_warning(texts, options, advice, capsys):
    score(*texts, **options)
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning:")
    assert advice in warning


def test_deliberate_segmentation_and_a_quoted_sign_draw_no_warning(capsys):
    segmented = ["一只 黑色 的 狗 在 草地 上", "两个 孩子 在 海边"]
    assert values(segmented, segmented, ["bleu1"], lang="zh", tokenizer="none") == pytest.approx(
        [100]
    )
    sign = [*ENGLISH[1], "A man stands under a sign that says 出口 in İzmir."] + ENGLISH[1] * 2
    assert values(sign, sign, ["bleu1"]) == pytest.approx([100])
    assert capsys.readouterr().err == ""


def test_an_unknown_tokeniser_is_refused():
    with pytest.raises(MmcapError, match=r"unknown tokenizer 'chars'\. Did you mean char"):
        score(*ENGLISH, tokenizer="chars")
