"""Without a model's name, a command uses the best shipped model that can do what was asked."""

import json

import numpy as np
import pytest
from helpers import invoke

import mmcap
from mmcap import MmcapError


@pytest.mark.parametrize(
    ("width", "options", "model"),
    [
        (768, {}, "everyday"),
        (768, {"lang": "en"}, "everyday"),
        (384, {}, "captioner"),
    ],
)
def test_features_go_to_the_model_that_reads_them(width, options, model):
    vector = np.random.default_rng(0).normal(0, width**-0.5, width)
    assert mmcap.caption(vector, **options) == mmcap.caption(vector, model=model, **options)


def test_a_photograph_goes_to_smolvlm_and_then_to_the_translator(real):
    photo = real / "coco_small/images/000000000711.jpg"
    (row,) = json.loads(invoke("caption", photo, "--lang", "de", "--json"))
    assert [row["english"]] == mmcap.load("smolvlm-coco").caption(photo)
    assert "living room" in row["english"]
    assert (row["lang"], "Wohnzimmer" in row["caption"]) == ("de", True)


def test_a_prompt_goes_to_the_base_of_the_default_model(real):
    photo, base = real / "coco_small/images/000000000711.jpg", mmcap.load().metadata.base.name
    asked = ("caption", photo, "--prompt", "Which room is this?", "--max-length", 8)
    answer = invoke(*asked)
    assert "living room" in answer.lower()
    assert answer == invoke(*asked, "--model", base)


def test_a_photograph_goes_to_a_smaller_model_if_only_that_can_do_the_job(real, tmp_path):
    photo = min((real / "coco_small/images").iterdir())
    (matched,) = json.loads(invoke("caption", photo, "--match", "--json"))
    assert [matched["caption"]] == mmcap.load("everyday").caption(photo)
    captioner = mmcap.load("captioner")
    for name, value in {"source": "A dog runs.", "pictures": tmp_path}.items():
        expected = captioner.caption(photo, **({} if name == "pictures" else {name: value}))
        assert invoke("caption", photo, f"--{name}", value) == f"{expected[0]}\n"
        assert expected != [matched["caption"]]


def test_no_shipped_model_gives_a_match_and_reads_a_source():
    with pytest.raises(MmcapError, match="--match needs the model everyday, and --source needs"):
        invoke("caption", "photo.jpg", "--match", "--source", "A dog.")


def test_translate_keeps_the_meaning_that_the_small_models_lose(tmp_path):
    lines = ["A man is not wearing a helmet. A car from 1965.", "ANNA MUÑOZ WALKS THROUGH BERLIN."]
    (tmp_path / "in.txt").write_text("\n".join(lines), encoding="utf-8")
    first, second = invoke("translate", tmp_path / "in.txt").splitlines()
    assert "keinen Helm" in first and "1965" in first
    assert second.startswith("ANNA MUÑOZ ") and second.endswith(" DURCH BERLIN.")
