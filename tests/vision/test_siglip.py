"""SigLIP's two towers against transformers."""

import hashlib
import json

import networks
import numpy as np
import pytest
import torch
import transformers
from helpers import cosines, invoke
from numpy.testing import assert_allclose
from PIL import Image
from sentencepiece import SentencePieceProcessor

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Recipe
from mmcap.vision.extractor import Network
from mmcap.vision.published import PINNED
from mmcap.vision.sentences import SentenceEncoder

NAME = "google/siglip-base-patch16-224"
SENTENCES = ["A dog.", "the  DOG's!", "(über 30)", "dog dog", "?"]


@torch.no_grad()
def test_both_towers_equal_pytorch_on_random_weights(tmp_path):
    theirs = networks.siglip(tmp_path)
    pictures = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    encoder = SentenceEncoder(Recipe(str(tmp_path)))
    sentences = [*SENTENCES, SENTENCES[0]]
    expected = theirs(
        torch.tensor(np.concatenate(list(map(encoder.tokens, sentences)))).long(),
        torch.tensor(pictures / 127.5 - 1).float().permute(0, 3, 1, 2),
    )
    vectors, grid = Network("backbone", str(tmp_path), 224)(pictures)
    assert_allclose(vectors, expected.image_embeds, atol=2e-5)
    patches = expected.vision_model_output.last_hidden_state
    assert_allclose(grid.reshape(patches.shape), patches, rtol=1e-3, atol=2e-4)
    assert_allclose(encoder(sentences), expected.text_embeds, atol=2e-5)
    assert cosines(encoder(sentences[:1]), encoder(sentences[1:2])) < 0.999


@torch.no_grad()
def test_the_published_towers_give_the_vectors_of_transformers(real, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    paths = sorted((real / "coco_small/images").iterdir())[:4]
    for path in paths:
        (photos / path.name).write_bytes(path.read_bytes())
    mmcap.extract(photos, tmp_path / "out", backbone="siglip")
    pinned = {"revision": PINNED[NAME][0]}
    tokens = transformers.SiglipTokenizer.from_pretrained(NAME, **pinned)(
        SENTENCES, padding="max_length", truncation=True, return_tensors="pt"
    ).input_ids
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(NAME, **pinned)(
        [Image.open(path) for path in paths], return_tensors="pt"
    ).pixel_values
    expected = transformers.SiglipModel.from_pretrained(NAME, **pinned)(tokens, pixels)
    encoder = SentenceEncoder(Recipe("siglip"))
    assert np.concatenate(list(map(encoder.tokens, SENTENCES))).tolist() == tokens.tolist()
    assert cosines(encoder(SENTENCES), expected.text_embeds).min() > 0.9999
    assert cosines(np.load(tmp_path / "out/features.npy"), expected.image_embeds).min() > 0.9999


def test_what_cannot_embed_sentences_is_named(tmp_path):
    networks.dinov2(tmp_path / "dino")
    with pytest.raises(MmcapError, match="embeds no sentences"):
        SentenceEncoder(Recipe(str(tmp_path / "dino")))
    networks.siglip(folder := tmp_path / "siglip")
    with pytest.raises(MmcapError, match="reads 224 pixels, not 256"):
        Network("backbone", str(folder), 256)
    with pytest.raises(MmcapError, match="are not those of the backbone"):
        SentenceEncoder(Recipe(str(folder), digests={"backbone": "other"}))
    (folder / "spiece.model").write_bytes(b"version https://git-lfs")
    with pytest.raises(MmcapError, match=r"cannot read .*spiece\.model"):
        SentenceEncoder(Recipe(str(folder)))
    (folder / "spiece.model").unlink()
    with pytest.raises(MmcapError, match=r"must hold spiece\.model"):
        SentenceEncoder(Recipe(str(folder)))


def red_photograph(folder):
    (folder / "photos").mkdir()
    Image.new("RGB", (32, 32), "red").save(folder / "photos/a.png")
    return folder / "photos"


def test_match_reads_the_whole_of_a_long_caption_and_the_weights_once(tmp_path, monkeypatch):
    theirs, photos = networks.siglip(tmp_path / "siglip"), red_photograph(tmp_path)
    captions = ["a lazy dog " * 4 + end for end in ("the quick fox", "brown jumps over")]
    results = tmp_path / "results.json"
    results.write_text(json.dumps([{"image_id": "a.png", "caption": x} for x in captions]))
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda *x: read.append(x[0].name) or file_digest(*x)
    )
    each = ["--per-image", tmp_path / "each.json", "--backbone", tmp_path / "siglip"]
    invoke("match", results, "--images", photos, *each)
    assert read.count(str(tmp_path / "siglip/model.safetensors")) == 1
    found = [row["siglip_cosine"] for row in json.loads((tmp_path / "each.json").read_text())]
    assert abs(found[0] - found[1]) > 0.1
    tokens = SentenceEncoder(Recipe(str(tmp_path / "siglip"))).tokens(captions[0])
    pieces = SentencePieceProcessor(model_file=str(tmp_path / "siglip/spiece.model"))
    assert len(tokens) > 1
    assert pieces.decode(tokens.ravel().tolist()) == captions[0]
    red = torch.tensor([1.0, -1, -1])[None, :, None, None].expand(1, 3, 224, 224)
    with torch.no_grad():
        both = theirs(torch.tensor(tokens).long(), red)
    expected = 100 * cosines(both.text_embeds.mean(0, keepdim=True), both.image_embeds)
    assert found[0] == pytest.approx(expected[0], abs=0.05)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "siglip", "text_config": {"vocab_size": 256000}}, "is a SigLIP 2"),
        ({"model_type": "siglip2"}, "type siglip2"),
    ],
)
def test_siglip_2_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    (tmp_path / "lines.txt").write_text("A dog.\nA cat.\nA cow.\n")
    (tmp_path / "c.csv").write_text("image,caption\na.png,A dog.\n")
    asked, photos = networks.serve(tmp_path, monkeypatch), red_photograph(tmp_path)
    for command in [
        ("match", tmp_path / "c.csv", "--images", photos),
        ("embed", tmp_path / "lines.txt", "--out", tmp_path / "out"),
    ]:
        with pytest.raises(MmcapError, match=message):
            invoke(*command, "--backbone", "google/siglip2-base-patch16-224")
    assert asked.keys() <= {"config.json", "preprocessor_config.json"}
