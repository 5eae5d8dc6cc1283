"""The models in checkpoints/, and the scores that their cards promise."""

import csv
import re

import pytest
from helpers import ROOT, invoke

import mmcap

FOLDER = ROOT / "checkpoints"
PAPERS = ("mat-flickr8k", "elliott-flickr8k", "elliott-en-de")


def test_they_stay_small_and_have_cards():
    sizes = {x.name: sum(path.stat().st_size for path in x.rglob("*")) for x in FOLDER.iterdir()}
    assert sizes.pop("everyday") < 40e6
    for name in ("smolvlm-coco", "t5-multi30k"):
        assert sizes.pop(name) < 15e6
        assert "| Terms |" in (FOLDER / name / "README.md").read_text()
    assert sum(map(sizes.pop, PAPERS)) < 15e6
    assert sum(sizes.values()) < 40e6
    assert "research" in (FOLDER / "everyday/README.md").read_text()
    for name in ("captioner", "translator-en-de", "transformer-en-de"):
        assert "research" in (FOLDER / name / "README.md").read_text()
        assert "de from a sentence in en" in invoke("inspect", name)


@pytest.mark.parametrize(
    ("name", "snow"),
    [("translator-en-de", "Schnee"), ("transformer-en-de", "Schnee"), ("captioner", "schnee")],
)
def test_they_translate_by_name(name, snow):
    """The captioner's card owns up to its lower-case nouns."""
    assert mmcap.translate(["Two dogs play in the snow."], model=name) == [
        f"Zwei Hunde spielen im {snow}."
    ]


def test_the_two_translators_decode_as_an_ensemble():
    both = ["transformer-en-de", "translator-en-de"]
    assert mmcap.translate(["Two dogs play in the snow."], model=both) == [
        "Zwei Hunde spielen im Schnee."
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["translator-en-de", "transformer-en-de", "t5-multi30k"])
def test_a_translator_scores_what_its_card_says(name, real, tmp_path):
    mmcap.prepare("multi30k", real / "multi30k", tmp_path, task=1)
    promised = re.search(r"BLEU (\d+\.\d)", (FOLDER / name / "README.md").read_text())[1]
    scores = mmcap.evaluate(name, "test", data=tmp_path, metrics="moses_bleu")
    assert scores["moses_bleu"] == pytest.approx(float(promised), abs=0.15)


@pytest.mark.parametrize("name", ["captioner", *PAPERS])
def test_a_captioner_scores_what_its_card_says(name, real, tmp_path):
    features = real / "flickr8k/features"
    arrays = {
        "features": features / "dinov2-small.npy",
        "objects": features / "dinov2-small-objects.npz",
    }
    if name == "elliott-en-de":
        mmcap.prepare("multi30k", real / "multi8k", tmp_path, task=1, **arrays)
    else:
        mmcap.prepare("flickr", real / "flickr8k", tmp_path, **arrays)
    promised = re.search(r"CIDEr (\d+\.\d)", (FOLDER / name / "README.md").read_text())[1]
    scores = mmcap.evaluate(name, "test", data=tmp_path, metrics="cider")
    assert scores["cider"] == pytest.approx(float(promised), abs=0.15)


def test_the_papers_models_caption_a_photograph(real, tmp_path):
    photo = real / "flickr8k/images/3385593926_d3e9c21170.jpg"  # a test image of two dogs in snow
    assert "dogs" in invoke("caption", photo, "--model", "mat-flickr8k", "--pictures", tmp_path)
    assert len(list(tmp_path.glob("*.attention.png"))) == 1
    assert "dog" in invoke("caption", photo, "--model", "elliott-flickr8k")
    source = ["--source", "Two dogs play in the snow."]
    assert "hund" in invoke("caption", photo, "--model", "elliott-en-de", *source)


def test_everyday_describes_real_photographs_in_sentences(real):
    photos = [real / f"coco_small/images/{number:012}.jpg" for number in (42, 359, 636, 711)]
    found = mmcap.caption(photos, model="everyday", match=True)
    assert all(re.fullmatch(r"[A-Z].*\.", one["caption"]) for one in found)
    for one, subject in zip(found[1:], ("traffic light", "toilet", "living room"), strict=True):
        assert subject in one["caption"]
    others = {photo.name: found[n - 1]["caption"] for n, photo in enumerate(photos)}
    wrong = mmcap.match(others, real / "coco_small/images")["siglip_cosine"]
    assert wrong + 5 < sum(one["siglip_cosine"] for one in found) / len(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["everyday", "smolvlm-coco"])
def test_a_model_of_coco_scores_what_its_card_says(name, real):
    with (real / "coco_small/captions.csv").open() as file:
        tested = {row["image"] for row in csv.DictReader(file) if row["split"] == "test"}
    found = mmcap.caption([real / "coco_small/images" / x for x in tested], model=name)
    promised = re.search(r"CIDEr (\d+\.\d)", (FOLDER / name / "README.md").read_text())[1]
    scores = mmcap.score(found, real / "coco_small/captions.csv", metrics="cider")
    assert scores["cider"] == pytest.approx(float(promised), abs=0.15)


def test_inspect_names_the_image_that_only_the_source_model_reads():
    assert "its source model also reads image (384)" in invoke("inspect", "elliott-en-de")
