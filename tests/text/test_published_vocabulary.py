"""The vocabulary that wraps a published tokeniser."""

import pytest
import tiny_smolvlm

from mmcap import MmcapError
from mmcap.models.smolvlm_files import published_vocabulary


@pytest.fixture(scope="module")
def vocabulary():
    return published_vocabulary(tiny_smolvlm.byte_level_tokenizer().to_str().encode())


@pytest.mark.parametrize(
    "text", ["a dog runs.", "Größe 小狗 🐕", "a " + " ".join(tiny_smolvlm.MARKS)]
)
def test_any_text_comes_back_and_none_becomes_a_special_token(vocabulary, text):
    *ids, end = vocabulary.encode(text)
    assert min(ids) >= len(tiny_smolvlm.MARKS)
    assert end == tiny_smolvlm.MARKS.index("<end_of_utterance>")
    assert vocabulary.decode([*ids, end, ids[0]]) == text
    assert b"".join(map(vocabulary.bytes_of, ids)) == f" {text}".encode()


def test_a_special_token_that_a_model_writes_is_left_out(vocabulary):
    assert vocabulary.decode([vocabulary.special_id("<image>"), *vocabulary.encode("a")]) == "a"


def test_a_damaged_file_is_named():
    with pytest.raises(MmcapError, match=r"tokenizer\.json is damaged"):
        published_vocabulary(b"{")
