"""The models in checkpoints/, and the scores that their cards promise."""

import re

import pytest
from helpers import ROOT, invoke

import mmcap

FOLDER = ROOT / "checkpoints"


def test_they_stay_small_and_have_cards():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*")) < 40e6
    for name in ("captioner", "translator-en-de"):
        assert "research" in (FOLDER / name / "README.md").read_text()
        assert "de from a sentence in en" in invoke("inspect", name)


@pytest.mark.parametrize(
    ("name", "snow"), [("translator-en-de", "Schnee"), ("captioner", "schnee")]
)
def test_they_translate_by_name(name, snow):
    """The captioner's card owns up to its lower-case nouns."""
    assert mmcap.translate(["Two dogs play in the snow."], model=name) == [
        f"Zwei Hunde spielen im {snow}."
    ]


@pytest.mark.slow
def test_the_translator_scores_what_its_card_says(real, tmp_path):
    mmcap.prepare("multi30k", real / "multi30k", tmp_path, task=1)
    promised = re.search(r"BLEU (\d+\.\d)", (FOLDER / "translator-en-de/README.md").read_text())[1]
    scores = mmcap.evaluate("translator-en-de", "test", data=tmp_path, metrics="moses_bleu")
    assert scores["moses_bleu"] == pytest.approx(float(promised), abs=0.15)


def test_the_captioner_scores_what_its_card_says(real, tmp_path):
    features = real / "flickr8k/features"
    arrays = {
        "features": features / "dinov2-small.npy",
        "objects": features / "dinov2-small-objects.npz",
    }
    mmcap.prepare("flickr", real / "flickr8k", tmp_path, **arrays)
    promised = re.search(r"CIDEr (\d+\.\d)", (FOLDER / "captioner/README.md").read_text())[1]
    scores = mmcap.evaluate("captioner", "test", data=tmp_path, metrics="cider")
    assert scores["cider"] == pytest.approx(float(promised), abs=0.15)
