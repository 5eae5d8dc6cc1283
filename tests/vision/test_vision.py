"""The backbones and the detector against PyTorch, and photographs as people have them."""

import json
import shutil
import struct
import zlib

import jax
import networks
import numpy as np
import pytest
import torch
import transformers
from helpers import cosines, invoke, spawn
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from safetensors.torch import load_file

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Recipe
from mmcap.distributed import devices
from mmcap.io import limits
from mmcap.vision.extractor import Extractor, Network, _compiled
from mmcap.vision.photos import load, photos_in, upright_size

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@torch.no_grad()
def in_pytorch(network, pictures):
    pixels = (pictures / 255 - MEAN) / STD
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
    _compiled.cache_clear()  # so that it is traced for that kind of device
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
    mmcap.extract(tmp_path / "photos", tmp_path / "resnet", backbone="resnet-50", size=224)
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
    causes = {"cut.jpg": "damaged", "script.jpg": "no image", "absent.jpg": "does not exist"}
    for name, cause in (causes | dict.fromkeys(["large.png", "bomb.png"], "limit")).items():
        with pytest.raises(MmcapError, match=f"{name}.*{cause}"):
            load(tmp_path / name, 224)


def test_a_known_network_is_downloaded_at_its_pinned_revision(tmp_path, monkeypatch):
    networks.dinov2(tmp_path)
    asked = networks.serve(tmp_path, monkeypatch)
    Network("backbone", "dinov2", 224)
    assert asked.keys() == {"config.json", "model.safetensors"}
    assert [len(revision) for revision in asked.values()] == [40, 40]


def _save_16_bit_colour(values, path):
    """Pillow cannot write such a PNG."""

    def chunk(kind, content):
        checksum = zlib.crc32(kind + content)
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("bits", [12, 14, 16])
def test_deep_colour_is_read_at_its_real_brightness(tmp_path, bits):
    _save_16_bit_colour(UPRIGHT * 0.8 * (2**bits - 1) / 255, tmp_path / "scan.png")
    assert np.abs(np.float32(load(tmp_path / "scan.png", 224)) - UPRIGHT * 0.8).max() <= 17


def test_extract_reads_any_image_at_any_depth_and_counts_what_it_skips(tmp_path):
    networks.dinov2(tmp_path / "backbone")
    (photos := tmp_path / "photos").mkdir()
    grey = np.random.default_rng(0).integers(200, size=(40, 60), dtype=np.uint8)
    plain = {"a.png": "PNG", "download": "PNG", "b.dat": "TIFF", "c.pgm": "PPM", "d.tga": "TGA"}
    for name, kind in (plain | {"e.j2k": "JPEG2000", "f.pcx": "PCX"}).items():
        Image.fromarray(grey).save(photos / name, kind)
    for bits, name in {10: "ten.png", 12: "twelve.png", 14: "fourteen.tif", 16: "all.pgm"}.items():
        Image.fromarray(np.uint16((grey / 255 * (2**bits - 1)).round())).save(photos / name)
    (photos / "notes.txt").write_text("BMW and other cars, in a line that starts as a bitmap does.")
    (photos / "empty").touch()
    (photos / "figure.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    done = spawn("extract", photos, "--out", tmp_path / "out", "--backbone", tmp_path / "backbone")
    assert (done.returncode, done.stdout[:15]) == (0, "wrote 11 images")
    assert "skipped 3 of the files" in done.stderr
    vectors = np.load(tmp_path / "out/features.npy")
    assert_allclose(vectors, vectors[[0] * 11], atol=2e-3)


COLOURS = {"image_mean": [0.3, 0.5, 0.7], "image_std": [0.4, 0.2, 0.3]}
CROPPED = {"size": {"shortest_edge": 130}, "crop_size": {"height": 112, "width": 112}}


@pytest.mark.parametrize(
    ("kind", "processor", "settings"),
    [
        ("dinov2", "Bit", CROPPED | COLOURS),
        ("dinov2", "Bit", CROPPED | {"do_normalize": False, "rescale_factor": 1 / 100}),
        ("resnet", "ConvNext", {"size": {"shortest_edge": 96}, "crop_pct": 0.8, "resample": 2}),
        ("resnet", "Siglip", {"size": {"height": 64, "width": 64}, "resample": 2} | COLOURS),
    ],
)
def test_extract_treats_photographs_as_the_backbones_processor_does(
    tmp_path, kind, processor, settings
):
    theirs = getattr(networks, kind)(backbone := tmp_path / "backbone")
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
    processor.save_pretrained(backbone)
    (photos := tmp_path / "photos").mkdir()
    random, pictures = np.random.default_rng(0), []
    for number, shape in enumerate([(151, 230, 3), (77, 40, 3)]):
        pictures.append(Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)))
        pictures[-1].save(photos / f"{number}.png")
    invoke("extract", photos, "--out", tmp_path / "out", "--backbone", backbone)
    with torch.no_grad():
        expected, _ = theirs(processor(pictures, return_tensors="pt").pixel_values)
    assert_allclose(np.load(tmp_path / "out/features.npy"), expected, rtol=2e-3, atol=3e-3)
    recipe = Recipe.beside(tmp_path / "out")
    (backbone / "preprocessor_config.json").unlink()  # the recipe alone says what was done
    again = [found["image"] for found in Extractor(recipe)(pictures)]
    assert_array_equal(again, np.load(tmp_path / "out/features.npy"))
    assert not recipe.matches(Recipe(recipe.backbone, size=recipe.size), objects=False)


def test_a_size_or_a_detector_keeps_the_whole_photograph(tmp_path):
    networks.dinov2(backbone := tmp_path / "backbone")
    networks.detr(tmp_path / "detector")
    (photos := tmp_path / "photos").mkdir()
    Image.effect_noise((150, 99), 50).save(photos / "a.png")
    (whole,) = Extractor(Recipe(str(backbone), size=112))([photos / "a.png"])
    transformers.BitImageProcessorPil(**CROPPED, image_mean=MEAN, image_std=STD).save_pretrained(
        backbone
    )
    for name, value in {"size": 112, "detector": tmp_path / "detector"}.items():
        invoke(
            "extract",
            photos,
            "--out",
            out := tmp_path / f"by {name}",
            "--backbone",
            backbone,
            f"--{name}",
            value,
        )
        assert_allclose(np.load(out / "features.npy")[0], whole["image"], atol=2e-3)
        assert Recipe.beside(out).version == 1
