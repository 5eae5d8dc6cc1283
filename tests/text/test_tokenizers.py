"""The tokenisers for other scripts, and vocabularies that use them."""

import gzip
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmcap import MmcapError
from mmcap.decoding import SpecialTokens
from mmcap.text.ptb import tokenize
from mmcap.text.tokenizer import TOKENIZERS, Tokenizer, shared_tokenizer, tokenizer_for
from mmcap.text.vocabulary import Subwords, Vocabulary

PAD, BOS, EOS, UNK = SpecialTokens()


@pytest.mark.parametrize(
    ("lang", "text", "tokens"),
    [
        (
            "zh",
            "一个穿T恤的人，拿着３．５米的（红）旗(旧)！",
            "一 个 穿 t 恤 的 人 拿 着 3.5 米 的 红 旗 旧",
        ),
        ("zh", "狗<unk>跑 ５０％", "狗 <unk> 跑 50 %"),
        ("ja", "「ﾎﾞｰﾙ」・人々、𠮷葛\U000e0100。", "ボ ー ル 人 々 𠮷 葛"),
        ("th", "น้ำ\u200bดี", "น ้ ำ ด ี"),
        ("km", "ឆ្កែ។", "ឆ ្ ក ែ"),
        ("bo", "ཁྱི་ནག།", "ཁ ྱ ི ་ ན ག"),
        ("hi", "क्\u200dष है॥", "क्\u200dष है"),
        ("ml", "അവന്\u200d ഓടി.", "അവന്\u200d ഓടി"),
        ("ur", "\u200fکتا ہے\u06d4 کیا؟ ٣٫٥", "کتا ہے کیا ٣٫٥"),
        ("he", "צה״ל בית־ספר", "צה״ל בית ספר"),
        ("hy", "Ինչո՞ւ շուն\u0589", "ինչու շուն"),
        ("am", "ውሻ፡ይሮጣል።", "ውሻ ይሮጣል"),
        ("el", "Ο ΣΚΥΛΟΣ\u0387 τρέχει\u037e", "ο σκυλος τρέχει"),
        ("uk", "М’яч і м'яч.", "м'яч і м'яч"),
        ("ca", "Una pel·lícula · nova", "una pel·lícula nova"),
        ("cs", "Nápis „Stůj“.", "nápis stůj"),
        ("tr", "I\u0307ki IRMAK", "iki ırmak"),
    ],
)
def test_each_script_is_split_by_its_own_rules(lang, text, tokens):
    assert tokenizer_for(None, lang).tokenize(text) == tokens.split()


@pytest.mark.parametrize("lang", ["fr", "cs"])
def test_french_and_czech_lose_only_stray_punctuation(real, lang):
    text = gzip.decompress((real / f"multi30k/task1/raw/val.{lang}.gz").read_bytes()).decode()
    assert len(text.splitlines()) > 1000
    for line in text.splitlines():
        expected = [token for token in tokenize(line) if token not in ("„", "‚")]
        assert tokenizer_for(None, lang).tokenize(line) == expected


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.text())
def test_no_token_is_empty_or_holds_a_space(name, text):
    for token in Tokenizer(name, "tr").tokenize(text):
        assert token.split() == [token]


def test_one_vocabulary_writes_chinese_without_spaces_and_english_with_them():
    captions = ["一个 男人 拿着 iPhone 15 Pro。", "A man holds a phone."]
    vocabulary = Vocabulary.build(
        captions, 1, False, tokenizer=shared_tokenizer(None, ["zh", "en"])
    )
    chinese, english = map(vocabulary.encode, captions)
    assert vocabulary.decode(chinese) == "一个男人拿着iphone 15 pro"
    assert vocabulary.decode(english) == "a man holds a phone"
    assert vocabulary.encode(vocabulary.decode(chinese)) == chinese
    assert vocabulary.decode_words(chinese) == [*"一个男人拿着", "iphone", "15", "pro"]
    assert vocabulary.word_places(chinese) == list(range(9))
    assert vocabulary.encode("一猫") == [chinese[0], UNK, EOS]


def test_a_shared_vocabulary_lower_cases_as_the_language_that_it_writes(capsys):
    assert shared_tokenizer(None, ["de"], ["en"]).name == "ptb"
    assert shared_tokenizer(None, ["tr"], ["en"]).tokenize("Irmak") == ["ırmak"]
    assert shared_tokenizer(None, ["en"], ["tr"]).tokenize("It İki") == ["it", "iki"]
    assert capsys.readouterr().err == ""
    assert shared_tokenizer(None, ["tr", "en"]).tokenize("It") == ["it"]
    assert "wrong for tr" in capsys.readouterr().err


def test_subwords_lower_case_by_the_language_if_they_are_given_one():
    pieces = Subwords.learn(["İki IRMAK"] * 3, 300, lowercase=True, lang="tr")
    assert "ırmak" in "".join(pieces.words)
    assert pieces.decode(pieces.encode("İki IRMAK")) == "iki ırmak"
    assert pieces.decode(Subwords(pieces.model, True).encode("IRMAK")) == "irmak"


@pytest.fixture(scope="module", params=["words", "subwords"])
def vocabulary(request):
    if request.param == "words":
        return Vocabulary(["a", "dog"], drop_unknown=False)
    return Subwords.learn(["a dog"], 300, lowercase=True)


@pytest.mark.parametrize("row", [list, tuple, iter, np.array, jnp.array, lambda x: [*np.int32(x)]])
def test_any_row_of_integers_is_decoded_up_to_its_end(vocabulary, row):
    ids = vocabulary.encode("a dog")
    assert vocabulary.decode(row([*ids, -100, 4])) == "a dog"
    assert vocabulary.decode(row([*ids[:-1], PAD, 4, EOS])) == "a dog"


@pytest.mark.parametrize(
    ("ids", "error", "cause"),
    [
        ([4, 9999], MmcapError, "token id 9999 is not"),
        (np.array([4, -1]), MmcapError, "token id -1 is not"),
        ([[4, 5]], TypeError, "nested"),
        (np.array([[4], [5]]), TypeError, "nested"),
        ([np.array([4])], TypeError, "nested"),
        (np.array([4.0]), TypeError, "must be integers"),
        (["a"], TypeError, "must be integers"),
        ("a dog", TypeError, "row of token ids"),
        (np.int32(4), TypeError, "row of token ids"),
    ],
)
def test_decode_names_what_is_wrong_with_its_ids(vocabulary, ids, error, cause):
    with pytest.raises(error, match=cause):
        vocabulary.decode(ids)


def test_other_misuse_of_a_vocabulary_is_named(vocabulary):
    with pytest.raises(TypeError, match="must be one string"):
        vocabulary.encode(["a dog"])
    with pytest.raises(TypeError, match="words must be a list"):
        Vocabulary("dog", False)
    with pytest.raises(TypeError, match="captions must be a list"):
        Vocabulary.build("a dog", 1, False)
    with pytest.raises(TypeError, match="tokenizer must be"):
        Vocabulary(["dog"], False, "char")
    with pytest.raises(MmcapError, match="lists dog more than once"):
        Vocabulary(["dog", "a", "dog"], False)


def test_text_and_metrics_do_not_import_jax():
    modules = "mmcap.metrics, mmcap.metrics.significance, mmcap.text.vocabulary"
    program = f"import sys, {modules}; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
