"""The backbones and the detector against PyTorch, and photographs as people have them."""

import json
import shutil

import jax
import networks
import numpy as np
import pytest
import torch
from helpers import invoke
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from PIL import ExifTags, Image
from safetensors.torch import load_file

import mmcap
from mmcap import MmcapError
from mmcap.base import devices, limits
from mmcap.data.recipe import Recipe
from mmcap.vision.networks import Network, _compiled
from mmcap.vision.photos import load, photos_in, upright_size


def cosines(a, b):
    a, b = (np.float64(x) / np.linalg.norm(np.float64(x), axis=1, keepdims=True) for x in (a, b))
    return (a * b).sum(axis=1)


@torch.no_grad()
def in_pytorch(network, pictures):
    pixels = (pictures / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return network(torch.tensor(pixels).float().permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("kind", "on_cpu"),
    [
        *((kind, True) for kind in ("dinov2", "resnet", "vgg16", "detr")),
        ("resnet", False),
        pytest.param("resnet101", True, marks=pytest.mark.slow),
    ],
)
def test_a_network_equals_pytorch_on_random_weights(kind, on_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr("mmcap.vision.networks._compiled", _compiled.__wrapped__)  # trace anew
    theirs = getattr(networks, kind)(tmp_path)
    pictures = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    expected = in_pytorch(theirs, pictures)
    ours = Network("detector" if kind == "detr" else "backbone", str(tmp_path), 224)(pictures)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=2e-4), ours, expected)
    assert all(np.ptp(x) > 0.01 for x in jax.tree.leaves(ours) if x.dtype.kind == "f")


@pytest.mark.parametrize(("kind", "size"), [("dinov2", 112), ("resnet", 100), ("detr", 160)])
def test_a_network_equals_pytorch_at_another_size(kind, size, tmp_path):
    theirs = getattr(networks, kind)(tmp_path)
    pictures = np.random.default_rng(0).integers(256, size=(2, size, size, 3), dtype=np.uint8)
    ours = Network("detector" if kind == "detr" else "backbone", str(tmp_path), size)(pictures)
    expected = in_pytorch(theirs, pictures)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=2e-4), ours, expected)


def test_extract_records_its_sizes_and_refuses_one_that_does_not_fit(tmp_path):
    networks.dinov2(tmp_path / "backbone")
    (photos := tmp_path / "photos").mkdir()
    Image.effect_noise((99, 99), 50).save(photos / "a.png")
    backbone = ["--backbone", tmp_path / "backbone"]
    for size in (112, 224):
        invoke("extract", photos, "--out", tmp_path / str(size), "--size", size, *backbone)
        assert Recipe.beside(tmp_path / str(size)).size == size
    small, large = (np.load(tmp_path / f"{size}/features.npy") for size in (112, 224))
    assert np.abs(small - large).max() > 0.01
    with pytest.raises(MmcapError, match="multiple"):
        mmcap.extract(photos, tmp_path / "odd", backbone=tmp_path / "backbone", size=100)


def copy_first_photos(real, folder, count):
    names = (real / "flickr8k/features/images.txt").read_text().split()[:count]
    folder.mkdir()
    for name in names:
        shutil.copy(real / "flickr8k/images" / name, folder)
    return names


def test_published_weights_give_the_precomputed_features(real, tmp_path):
    known, count = real / "flickr8k/features", 8
    names = copy_first_photos(real, tmp_path / "photos", count)
    mmcap.extract(tmp_path / "photos", tmp_path / "dino", detector="detr")
    mmcap.extract(tmp_path / "photos", tmp_path / "resnet", backbone="resnet-50")
    assert (tmp_path / "dino/images.txt").read_text().split() == names
    for ours, theirs in (("dino", "dinov2-small.npy"), ("resnet", "resnet50-first100.npy")):
        found = np.load(tmp_path / ours / "features.npy")
        assert cosines(found, np.load(known / theirs)[:count]).min() >= 0.999
    ours, theirs = (
        np.load(tmp_path / "dino/objects.npz"),
        np.load(known / "dinov2-small-objects.npz"),
    )
    rows = np.isin(theirs["image_id"], names)
    for name in ("image_id", "labels"):
        assert ours[name].tolist() == theirs[name][rows].tolist()
    assert_allclose(ours["boxes"], theirs["boxes"][rows], atol=1e-3)
    assert cosines(ours["features"], theirs["features"][rows]).min() >= 0.999


@pytest.mark.slow
def test_the_published_vgg_gives_pytorchs_fc7(real, tmp_path):
    photos = tmp_path / "photos"
    names = copy_first_photos(real, photos, 8)
    mmcap.extract(photos, tmp_path / "out", backbone="vgg16")
    theirs = networks.Vgg16()
    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    theirs.load_state_dict({name: x for name, x in weights.items() if "head" not in name})
    expected, _ = in_pytorch(theirs, np.stack([Image.open(photos / name) for name in names]))
    assert_allclose(np.load(tmp_path / "out/features.npy"), expected, rtol=1e-3, atol=2e-4)


def test_weights_that_cannot_be_used_are_named(tmp_path):
    networks.dinov2(tmp_path)
    with pytest.raises(MmcapError, match="type dinov2, and a detector is one of: detr"):
        Network("detector", str(tmp_path), 320)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(MmcapError, match="do not fit its config"):
        Network("backbone", str(tmp_path), 224)
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(MmcapError, match=r"cannot read .*model\.safetensors"):
        Network("backbone", str(tmp_path), 224)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(MmcapError, match="must hold"):
        Network("backbone", str(tmp_path), 224)
    with pytest.raises(MmcapError, match="neither a folder nor a name"):
        Network("backbone", "../absent", 224)


UPRIGHT = np.zeros((40, 60, 3), np.uint8)
UPRIGHT[:20, :30], UPRIGHT[20:], UPRIGHT[:20, 30:] = (200, 30, 30), (20, 60, 220), 255
GREY = np.asarray(Image.fromarray(UPRIGHT).convert("L"))


def _turned(path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save(path, exif=exif, quality=95)


def _transparent(mode):
    opaque = (UPRIGHT != 255).any(axis=2, keepdims=True)
    image = Image.fromarray(np.dstack([UPRIGHT * opaque, 255 * opaque]).astype(np.uint8))
    return image.convert(mode).save


@pytest.mark.parametrize(
    ("name", "save", "grey"),
    [
        ("turned.jpg", _turned, False),
        ("grey.JPEG", Image.fromarray(GREY).save, True),
        ("cmyk.jpg", Image.fromarray(UPRIGHT).convert("CMYK").save, False),
        ("alpha.png", _transparent("RGBA"), False),
        ("palette.png", _transparent("P"), False),
        ("grey alpha.PNG", _transparent("LA"), True),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257).save, True),
        ("float.tif", Image.fromarray(np.float32(GREY / 255)).save, True),
        ("Grüße aus Köln.WebP", Image.fromarray(UPRIGHT).save, False),
    ],
)
def test_a_photograph_is_decoded_as_its_owner_sees_it(tmp_path, name, save, grey):
    save(tmp_path / name)
    assert photos_in(tmp_path) == [tmp_path / name]
    assert upright_size(tmp_path / name) == (60, 40)
    expected = np.dstack([GREY] * 3) if grey else UPRIGHT
    assert np.abs(np.float32(load(tmp_path / name, 224)) - expected).mean() < 6


def test_hidden_files_other_files_and_loops_are_passed_over(tmp_path):
    for name in ("b.jpg", "a/c.png", ".x.jpg", "__MACOSX/._b.jpg", ".cache/d.jpg", "Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert photos_in(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.jpg"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_photograph_that_cannot_be_read_is_named(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(99, 99, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    (tmp_path / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Image.new("1", (12_000, limits.PHOTO // 12_000 + 1)).save(tmp_path / "large.png")
    Image.new("1", (14_000, 14_000)).save(tmp_path / "bomb.png")
    causes = {"cut.jpg": "damaged", "script.jpg": "none of", "absent.jpg": "does not exist"}
    for name, cause in (causes | dict.fromkeys(["large.png", "bomb.png"], "limit")).items():
        with pytest.raises(MmcapError, match=f"{name}.*{cause}"):
            load(tmp_path / name, 224)


def test_a_known_network_is_downloaded_at_its_pinned_revision(tmp_path, monkeypatch):
    networks.dinov2(tmp_path)
    asked = []

    def download(name, file, revision):
        asked.append(revision)
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    Network("backbone", "dinov2", 224)
    assert [len(revision) for revision in asked] == [40, 40]
