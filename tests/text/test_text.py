import gzip
import unicodedata

import pytest
from helpers import needs_java
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from mmcap import MmcapError
from mmcap.decoding import SpecialTokens
from mmcap.text.ptb import tokenize
from mmcap.text.vocabulary import Subwords, Vocabulary

PAD, BOS, EOS, UNK = SpecialTokens()
AWKWARD = [
    "The man's dog can't, won't and cannot swim.",
    "Größe: ein „weißer“ Bär isst Öl – à l'école, žluťoučký kůň!",
    "Two (2) kids [left] {right} pay $3.50, or 1,000% more...",
    "He said &quot;rock &amp; roll&quot; at AT&T, didn&apos;t he?",
    "Mr. Smith of St. Louis, U.S.A. wears a black/white T-shirt",
    "an <unk> and <eos> ||| a dog 🐕 runs",
    "the dogs' bowls, the 1990s, five o'clock, gonna go -- now",
    "-lrb- already split -rrb- ca n't 's",
]


def by_java(captions):
    tokens = PTBTokenizer().tokenize({n: [{"caption": text}] for n, text in enumerate(captions)})
    return [tokens[n][0].split() for n in range(len(captions))]


@needs_java
def test_awkward_captions_split_as_in_java():
    assert [tokenize(text) for text in AWKWARD] == by_java(AWKWARD)


@needs_java
@pytest.mark.parametrize(
    "corpus", ["flickr8k", *(pytest.param(x, marks=pytest.mark.slow) for x in ("en", "de"))]
)
def test_real_captions_split_as_in_java(real, corpus):
    if corpus == "flickr8k":
        lines = (real / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
        captions = [line.split("\t", 1)[1] for line in lines]
    else:
        files = sorted(real.glob(f"multi30k/task*/raw/*.{corpus}.gz"))
        captions = [
            s for file in files for s in gzip.decompress(file.read_bytes()).decode().splitlines()
        ]
    assert len(captions) > 40_000
    same = sum(
        tokenize(text) == theirs for text, theirs in zip(captions, by_java(captions), strict=True)
    )
    assert same / len(captions) >= 0.999


def test_decomposed_accents_read_like_composed_ones():
    assert tokenize(unicodedata.normalize("NFD", "Ein Bär")) == ["ein", "bär"]


@given(st.text())
def test_no_token_can_break_a_line_or_a_meteor_request(text):
    for token in tokenize(text):
        assert token.split() == [token]
        assert "|||" not in token


def test_rare_words_are_dropped_or_become_unk():
    captions = ["A dog runs.", "a dog <eos>", "A cat <eos>"]
    dropping = Vocabulary.build(captions, 2, drop_unknown=True)
    assert dropping.words == ("a", "dog")
    assert dropping.encode("A cat, a dog <eos>") == [4, 4, 5, EOS]
    assert Vocabulary.build(captions, 2, drop_unknown=False).encode("a cat <eos>") == [
        4,
        UNK,
        UNK,
        EOS,
    ]
    assert dropping.decode([4, 5, EOS, 4]) == "a dog"


PIECES = Subwords.learn(AWKWARD * 3, 400, lowercase=False)


@given(st.lists(st.text(st.characters(categories=["L", "N"]), min_size=1), max_size=5))
def test_subwords_spell_any_words_and_know_which_piece_is_in_which(words):
    text = unicodedata.normalize("NFC", " ".join(words))
    ids = PIECES.encode(text)
    assert (PIECES.decode(ids), ids[-1]) == (text, EOS)
    assert sorted(set(PIECES.word_places(ids))) == list(range(len(words)))


def test_subwords_close_tokenised_text_and_read_a_hidden_word_as_one_token():
    assert (
        PIECES.decode(PIECES.encode(" A man 's  dog , .5 m\ntall .")) == "A man's dog, .5 m tall."
    )
    assert PIECES.encode("a <unk> dog") == [*PIECES.encode("a")[:-1], UNK, *PIECES.encode("dog")]
    lower = Subwords(PIECES.model, lowercase=True)
    assert lower.decode(lower.encode("Ein Bär!")) == "ein bär!"


def test_the_words_take_the_ids_that_the_special_tokens_leave():
    special = SpecialTokens(pad=5, bos=4, eos=0, unk=2)
    vocabulary = Vocabulary.build(["A dog.", "A"], 1, False, special=special)
    assert vocabulary.encode("A black dog") == [1, 2, 3, 0]
    assert vocabulary.decode([1, 3, 0, 1]) == vocabulary.decode([1, 3, 5, 1]) == "a dog"
    for wrong in (special._replace(pad=0), special._replace(pad=6), special._replace(pad=-1)):
        with pytest.raises(MmcapError, match="four distinct ids below 6"):
            Vocabulary(["a", "dog"], False, special=wrong)
