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


@pytest.mark.parametrize("name", ["translator-en-de", "captioner"])
def test_they_translate_by_name(name):
    assert mmcap.translate(["Two dogs play in the snow."], model=name) == [
        "Zwei Hunde spielen im Schnee."
    ]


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
