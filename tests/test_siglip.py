"""SigLIP's two towers against transformers."""

import networks
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image
from test_vision import cosines

import mmcap
from mmcap import MmcapError
from mmcap.data.recipe import Recipe
from mmcap.vision.networks import Network
from mmcap.vision.published import REVISIONS
from mmcap.vision.sentences import SentenceEncoder

NAME = "google/siglip-base-patch16-224"
SENTENCES = ["A dog.", "the  QUICK, brown fox's jumps!", "Zwei Männer (über 30)", "dog " * 80, "?"]


@torch.no_grad()
def test_both_towers_equal_pytorch_on_random_weights(tmp_path):
    theirs = networks.siglip(tmp_path)
    pictures = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    encoder = SentenceEncoder(Recipe(str(tmp_path)))
    sentences = [*SENTENCES, SENTENCES[0]]
    expected = theirs(
        torch.tensor(encoder.tokens(sentences)).long(),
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
    pinned = {"revision": REVISIONS[NAME]}
    tokens = transformers.SiglipTokenizer.from_pretrained(NAME, **pinned)(
        SENTENCES, padding="max_length", truncation=True, return_tensors="pt"
    ).input_ids
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(NAME, **pinned)(
        [Image.open(path) for path in paths], return_tensors="pt"
    ).pixel_values
    expected = transformers.SiglipModel.from_pretrained(NAME, **pinned)(tokens, pixels)
    encoder = SentenceEncoder(Recipe("siglip"))
    assert encoder.tokens(SENTENCES).tolist() == tokens.tolist()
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
    with pytest.raises(MmcapError, match=r"must also hold spiece\.model"):
        SentenceEncoder(Recipe(str(folder)))
