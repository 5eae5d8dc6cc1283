"""T5's vocabulary, which has to make up for the characters that it lacks."""

import pytest
import tiny_t5
from hypothesis import given
from hypothesis import strategies as st

from mmcap import MmcapError
from mmcap.text.t5 import T5Vocabulary

VOCABULARY = T5Vocabulary(tiny_t5.tokenizer().to_str().encode())


def written(text):
    """The text as the model would write it, with its gaps."""
    return VOCABULARY.decode(VOCABULARY.encode(text))


def test_text_never_becomes_a_special_token_but_a_masked_word_does():
    *ids, end = VOCABULARY.encode("a <pad> </s> <extra_id_0>")
    assert end == 1 and not {0, 1, 3} & set(ids)
    assert VOCABULARY.encode("a <unk> runs")[1] == VOCABULARY.special.unk == 3


@pytest.mark.parametrize(
    ("source", "raw", "lang", "expected"),
    [
        ("Muñoz runs 🐕.", "Mu\ufffdoz rennt \ufffd.", "de", "Muñoz rennt 🐕."),
        ("a piñata", "eine Pi\ufffdata-Party", "de", "eine Piñata-Party"),
        ("in Łódź", "in Lódz", "de", "in Lódz Łódź"),
        ("a jalapeño", "ein jalapeno", "de", "ein jalapeño"),
        ("a dog👩‍👩‍👧 in 北京", "ein Hund in", "de", "ein Hund in 👩‍👩‍👧 北京"),
        ("🐕 or 🐈", "\ufffd oder \ufffd", "de", "🐕 oder 🐈"),
        ("apples in oil", "\ufffdpfel in \ufffdl", "de", "Äpfel in Öl"),
        ("an egg", "\ufffd Noël, un \ufffduf au ma\ufffds", "fr", "À Noël, un œuf au maïs"),
        ("A DOG RUNS.", "Ein Hund rennt.", "de", "EIN HUND RENNT."),
        ("USA", "die USA", "de", "die USA"),
    ],
)
def test_a_translation_gets_its_lacking_characters_back(source, raw, lang, expected):
    assert VOCABULARY.completed(raw, lang, source, "en") == expected


def test_capitals_are_read_in_lower_case():
    assert written('"A DOG RUNS."').endswith("A dog runs. \ufffd")


def test_an_ordinary_word_of_the_source_language_is_not_copied():
    assert VOCABULARY.completed("older men", "en", "Ältere Männer", "de") == "older men"


@given(st.text("ab .ñŁ🐕{²北", max_size=12), st.text("ab \ufffd", max_size=8))
def test_no_lacking_character_vanishes_whatever_the_model_writes(source, raw):
    completed = VOCABULARY.completed(raw, "de", source, "en")
    assert all(completed.count(one) >= source.count(one) for one in "ñŁ🐕{²北")


def test_a_language_whose_letters_it_lacks_is_refused():
    VOCABULARY.check_letters(["Ältere Männer", "Öl"], "de", is_written=True)
    with pytest.raises(MmcapError, match=r"2 of the 3 cs sentences .* lacks: ž č\."):
        VOCABULARY.check_letters(["muž", "žena a kočka", "pes"], "cs", is_written=True)
