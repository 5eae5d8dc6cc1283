"""From a folder of photographs through extract, prepare and train to caption."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import jax
import networks
import numpy as np
import pytest
import torch
from formats import write
from helpers import TINY, contents, invoke, spawn
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.inference import extract as extracting
from mmcap.vision.extractor import Extractor

COLOURS = {"red": (220, 20, 20), "green": (20, 200, 40), "blue": (30, 30, 230)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Weights, photographs of one colour each, their features, a data set and a run."""
    root, random, rows = tmp_path_factory.mktemp("own"), np.random.default_rng(0), []
    networks.dinov2(root / "backbone")
    networks.detr(root / "detector")
    for number, colour in enumerate([*COLOURS] * 8):
        name = f"{colour}/Foto {number:02} ü.png"
        (root / "photos" / colour).mkdir(parents=True, exist_ok=True)
        pixels = (random.normal(0, 9, (30, 50, 3)) + COLOURS[colour]).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(root / "photos" / name)
        rows.append(f"{name},{'train' if number < 18 else 'val'},a {colour} wall")
    printed = invoke("extract", root / "photos", "--out", root / "features", *weights(root))
    assert printed.startswith("wrote 24 images and ")
    table = write(root / "captions.csv", "\n".join(["image,split,caption", *rows]))
    mmcap.prepare("table", table, root / "data", features=root / "features")
    overrides = TINY | {"train.batch_size": 4, "train.max_epochs": 6, "train.select": "perplexity"}
    mmcap.train("mat/mat_adam", root / "data", root / "run", overrides)
    return root


def weights(root):
    return "--backbone", root / "backbone", "--detector", root / "detector"


@pytest.fixture(scope="module")
def model(root):
    return mmcap.load(root / "run")


def test_a_run_captions_photographs_by_the_extractor_that_it_records(root):
    results = json.loads(invoke("caption", root / "photos", "--model", root / "run", "--json"))
    assert results == [
        {"image": str(path), "lang": "en", "caption": f"a {path.parent.name} wall"}
        for path in sorted((root / "photos").glob("*/*"))
    ]


def test_paths_pil_images_and_features_give_the_same_result(root, model):
    name = (root / "features/images.txt").read_text().splitlines()[0]
    objects, vectors = (
        np.load(root / "features/objects.npz"),
        np.load(root / "features/features.npy"),
    )
    features = {"image": vectors[0], "objects": objects["features"][objects["image_id"] == name]}
    path = root / "photos" / name
    results = model.describe([path, str(path), Image.open(path), features], n_best=2)
    assert [result["caption"] for result in results] == ["a blue wall"] * 4
    assert np.ptp([result["n_best"][1]["score"] for result in results]) < 1e-3
    assert model.caption(path) == ["a blue wall"]
    assert len(model.caption(vectors[:3])) == 3
    assert model.caption([]) == []


def test_other_batch_sizes_do_not_compile_again(root, model, caplog):
    photos = sorted((root / "photos").glob("*/*"))
    for count in (1, 3, 8):
        model.caption(photos[:count])
    with jax.log_compiles():
        for count in (2, 4, 5, 6, 7):
            model.caption(photos[-count:])
        assert "Compiling" not in caplog.text
        model.caption(photos[:9])
        assert "Compiling" in caplog.text


def test_loading_a_model_again_does_not_compile_again(root, caplog):
    photo = next((root / "photos/red").iterdir())
    first = mmcap.caption(photo, model=root / "run")
    with jax.log_compiles():
        assert mmcap.caption(photo, model=root / "run") == first
    assert "Compiling" not in caplog.text


def test_the_picture_shows_each_word_and_nothing_is_overwritten(root, tmp_path):
    photo = next((root / "photos/red").iterdir())
    results = mmcap.caption([photo, photo], model=root / "run", pictures=tmp_path)
    assert sorted(result["picture"] for result in results) == sorted(map(str, tmp_path.iterdir()))
    assert {found["name"] for found in results[0]["objects"]} <= {"cat", "<b>dog</b>"}
    red = (
        np.abs(np.float32(Image.open(results[0]["picture"]))[..., :3] - COLOURS["red"]) < 30
    ).all(2)
    assert [panel.any() for panel in np.array_split(red, 5, axis=1)] == [True] * 3 + [False] * 2
    with pytest.raises(MmcapError, match="--overwrite"):
        mmcap.caption(photo, model=root / "run", pictures=tmp_path)


def test_a_damaged_photograph_is_named_and_the_rest_are_captioned(root, model, tmp_path):
    folder = shutil.copytree(root / "photos/green", tmp_path / "photos")
    (folder / "broken.JPG").write_bytes(b"\xff\xd8\xff junk")
    done = spawn("caption", folder, "--model", root / "run")
    assert done.returncode == 1
    assert done.stdout.count("\ta green wall\n") == 8
    assert done.stderr.startswith(f"error: {folder / 'broken.JPG'} is damaged")
    with pytest.raises(MmcapError, match=r"broken\.JPG"):
        model.caption([folder / "broken.JPG"])


def test_without_network_or_cache_the_error_names_the_model_and_the_way_out(root, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    done = spawn("extract", root / "photos", "--out", tmp_path / "out", **offline)
    assert done.returncode == 1
    assert "error: the model facebook/dinov2-small is needed" in done.stderr
    assert "--backbone FOLDER" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_copy_of_the_weights_is_accepted_and_other_weights_are_not(root, tmp_path):
    photo, copy = root / "photos/red", shutil.copytree(root / "backbone", tmp_path / "copy")
    assert mmcap.caption(photo, model=root / "run", backbone=copy)[0]["caption"] == "a red wall"
    networks.dinov2(copy, seed=1)
    with pytest.raises(MmcapError, match="not those of the backbone"):
        mmcap.caption(photo, model=root / "run", backbone=copy)
    mmcap.extract(root / "photos", tmp_path / "features", backbone=copy, detector=root / "detector")
    mmcap.prepare("table", root / "captions.csv", tmp_path / "data", features=tmp_path / "features")
    with pytest.raises(MmcapError, match="same extractor"):
        mmcap.generate(root / "run", "val", data=tmp_path / "data")


def test_extraction_resumes_and_adds_what_was_mended(root, tmp_path, monkeypatch):
    photos, out = shutil.copytree(root / "photos", tmp_path / "photos"), tmp_path / "out"
    networks_ = {"backbone": root / "backbone", "detector": root / "detector"}
    broken, seen, pictures = sorted(photos.glob("*/*"))[3], [], Extractor._pictures
    whole = broken.read_bytes()
    broken.write_bytes(whole[:200])

    def failing(self, photo):
        if photo.name.startswith("Foto 21"):
            raise KeyboardInterrupt
        return pictures(self, photo)

    monkeypatch.setattr(extracting, "_PART", 5)
    monkeypatch.setattr(Extractor, "_pictures", failing)
    with pytest.raises(KeyboardInterrupt):
        mmcap.extract(photos, out, **networks_)
    assert not (out / "features.npy").exists()
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        mmcap.extract(photos, out, **networks_, threshold=0.1)
    monkeypatch.setattr(Extractor, "_pictures", lambda self, x: seen.append(x) or pictures(self, x))
    done = mmcap.extract(photos, out, **networks_)
    assert (done["images"], list(done["failed"])) == (23, [f"blue/{broken.name}"])
    assert len(seen) == 9
    broken.write_bytes(whole)
    assert not mmcap.extract(photos, out, **networks_)["failed"]
    assert len(seen) == 10
    assert contents(out).keys() == contents(root / "features").keys()
    assert_allclose(*(np.load(x / "features.npy") for x in (out, root / "features")), atol=2e-3)
    assert_array_equal(*(np.load(x / "objects.npz")["image_id"] for x in (out, root / "features")))
    for folder, message in ((out, "is finished"), (photos, "did not make it")):
        with pytest.raises(MmcapError, match=message):
            mmcap.extract(photos, folder, **networks_)


@pytest.mark.parametrize("scored", [True, False])
def test_boxes_from_a_file_are_pooled_from_the_backbones_map(root, tmp_path, scored):
    (tmp_path / "photos").mkdir()
    picture = Image.open(next((root / "photos/red").iterdir())).resize((64, 32))
    picture.save(tmp_path / "photos/COCO_val2014_000000000042.png")
    picture.save(tmp_path / "photos/COCO_val2014_000000000043.png")
    boxes = [([0, 0, 8, 2], 0.7), ([32, 16, 32, 16], 0.9), ([0, 0, 4, 4], 0.2)][: 2 + scored]
    found = [
        {"image_id": 42, "category_id": 18, "bbox": box} | ({"score": score} if scored else {})
        for box, score in boxes
    ]
    file, out = write(tmp_path / "boxes.json", found), tmp_path / "out"
    mmcap.extract(tmp_path / "photos", out, backbone=root / "backbone", boxes=file)
    objects = np.load(out / "objects.npz")
    assert objects["boxes"].tolist() == [[0.5, 0.5, 1, 1], [0, 0, 0.125, 0.0625]]
    pixels = np.asarray(picture.resize((224, 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    grid = networks.dinov2(tmp_path / "same")(
        torch.tensor(pixels[None]).float().permute(0, 3, 1, 2)
    )[1]
    expected = [grid[0, 8:, 8:].mean((0, 1)).tolist(), grid[0, 0, :2].mean(0).tolist()]
    assert_allclose(objects["features"], expected, atol=5e-3)
    table = write(tmp_path / "t.csv", "image,caption\nCOCO_val2014_000000000042.png,a wall")
    mmcap.prepare("table", table, tmp_path / "data", features=out, split="test")
    assert Store(tmp_path / "data").origin.ground_truth_boxes != scored


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (np.zeros(5), {}, r"shape \(5,\).*\(32\)"),
        (np.full((9, 9, 3), 7.5), {}, "is no picture"),
        (np.full(32, np.nan), {}, "finite"),
        ({"picture": 1}, {}, "need the key 'image'"),
        ([object()], {}, "no path, PIL image or array"),
        (np.zeros(32), {"lang": "de"}, "writes en"),
        (np.zeros(32), {"source": "a wall"}, "reads no sentence"),
    ],
)
def test_what_a_model_cannot_caption_is_named(model, given, options, message):
    with pytest.raises(MmcapError, match=message):
        model.caption(given, **options)


def test_a_run_on_outside_features_says_that_it_cannot_take_photographs(root, trained):
    with pytest.raises(MmcapError, match=r"does not record.*--backbone"):
        mmcap.caption(root / "photos", model=trained("elliott/mlm"))


def rows_of(path):
    text = path.read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, text) if path.suffix == ".jsonl" else csv.DictReader(text))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_killed_caption_job_resumes_without_a_gap_or_a_repeat(
    root, tmp_path, monkeypatch, suffix
):
    photos = shutil.copytree(root / "photos", tmp_path / "photos")
    (photos / 'green/=broken,".png').write_bytes(b"junk")
    job = partial(mmcap.caption, photos, model=root / "run")
    monkeypatch.setattr("mmcap.inference.caption._CHUNK", 8)
    assert job(out=tmp_path / f"whole{suffix}") | {"out": ""} == {
        "out": "",
        "rows": 25,
        "failed": 1,
    }
    out, describe, seen = tmp_path / f"out{suffix}", mmcap.Model.describe, []

    def dying(self, names, **options):
        seen.append(len(names))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return describe(self, names, **options)

    monkeypatch.setattr(mmcap.Model, "describe", dying)
    with pytest.raises(KeyboardInterrupt):
        job(out=out)
    assert len(rows_of(out)) == 16
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        job(out=out, beam=2)
    for _ in range(2):
        assert job(out=out)["rows"] == 25
    assert seen == [8, 8, 8, 8, 2, 1]  # each rerun tries the broken photograph again
    assert out.read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()
    rows = rows_of(out)
    assert [row["image"] for row in rows] == list(map(str, sorted(photos.glob("*/*"))))
    assert [number for number, row in enumerate(rows) if row.get("error")] == [8]
    with out.open("a") as file:
        file.write("my own note")
    with pytest.raises(MmcapError, match="has changed"):
        job(out=out)


@pytest.mark.parametrize("options", [{}, {"beam": 3, "length_penalty": 0.7}, {"seed": 1}])
def test_a_captions_mean_log_probability_is_that_of_its_tokens(root, options):
    results = mmcap.generate(root / "run", "val", mean_logprob=True, **options)
    forced = mmcap.logprob(root / "run", [(x["image_id"], x["caption"]) for x in results], "val")
    expected = [np.mean(result["token_logprobs"]) for result in forced]
    assert_allclose([result["mean_logprob"] for result in results], expected, atol=1e-5)


def test_shards_share_the_photographs_and_score_reads_their_captions(root, tmp_path):
    for number in (1, 2, 3):
        out = tmp_path / f"{number}.jsonl"
        invoke(
            "caption",
            root / "photos",
            "--model",
            root / "run",
            "--out",
            out,
            "--shard",
            f"{number}/3",
        )
    rows = [row for number in (1, 2, 3) for row in rows_of(tmp_path / f"{number}.jsonl")]
    assert [row["image"] for row in rows] == list(map(str, sorted((root / "photos").glob("*/*"))))
    assert all(row["mean_logprob"] < 0 for row in rows)
    references = {row["image"]: ["a red wall"] for row in rows}
    assert mmcap.score(out, references)["bleu1"] == pytest.approx(100)
    with pytest.raises(MmcapError, match="K from 1 to N"):
        mmcap.caption(root / "photos", model=root / "run", shard="0/3")


def test_the_last_shard_of_an_extraction_joins_them_all(root, tmp_path):
    job = ("extract", root / "photos", "--out", tmp_path, *weights(root), "--shard")
    assert "16 photographs left" in invoke(*job, "3/3")
    assert "8 photographs left" in invoke(*job, "1/3")
    assert not (tmp_path / "features.npy").exists()
    assert invoke(*job, "2/3").startswith("wrote 24 images")
    for name in ("images.txt", "features.npy"):
        assert (tmp_path / name).read_bytes() == (root / "features" / name).read_bytes()


def test_the_hosts_of_a_job_share_the_photographs(root, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    program = (
        "import mmcap, sys; root, out = sys.argv[1:]; mmcap.configure();"
        "mmcap.caption(f'{root}/photos', model=f'{root}/run', out=f'{out}/c.jsonl');"
        "mmcap.extract(f'{root}/photos', f'{out}/f', backbone=f'{root}/backbone')"
    )
    shared = os.environ | {"MMCAP_COORDINATOR": address, "MMCAP_HOSTS": "2"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", program, root, tmp_path], env=shared | {"MMCAP_HOST_ID": n}
        )
        for n in "01"
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    rows = [row for number in (1, 2) for row in rows_of(tmp_path / f"c.{number}-of-2.jsonl")]
    expected = [(str(x), f"a {x.parent.name} wall") for x in sorted((root / "photos").glob("*/*"))]
    assert [(row["image"], row["caption"]) for row in rows] == expected
    assert_array_equal(*(np.load(x / "features.npy") for x in (tmp_path / "f", root / "features")))


def test_overwriting_captions_again_and_a_typo_loses_nothing(root, tmp_path):
    photos, out = shutil.copytree(root / "photos/red", tmp_path / "photos"), tmp_path / "c.jsonl"
    job = partial(mmcap.caption, photos, model=root / "run", out=out)
    (photos / "z.png").write_bytes(b"junk")
    assert job()["failed"] == 1
    before = out.read_bytes()
    with pytest.raises(MmcapError, match="not 'fr'"):
        job(overwrite=True, lang="fr")
    assert out.read_bytes() == before
    shutil.copy(next((root / "photos/blue").iterdir()), photos / "z.png")
    assert job(overwrite=True)["failed"] == 0


def test_samples_do_not_depend_on_chunks_or_shards(root, tmp_path, monkeypatch):
    job = partial(mmcap.caption, root / "photos", model=root / "run", temperature=3.0)
    expected = [one["caption"] for one in job()]
    monkeypatch.setattr("mmcap.inference.caption._CHUNK", 8)
    job(out=tmp_path / "c.jsonl", shard="2/2")
    assert [row["caption"] for row in rows_of(tmp_path / "c.jsonl")] == expected[12:]
    assert expected[:8] != expected[12:20]


def test_a_packed_run_names_no_folder_and_still_takes_its_networks(root, model, tmp_path):
    mmcap.pack(root / "run", tmp_path)
    assert not any(str(root).encode() in content for content in contents(tmp_path).values())
    packed = mmcap.load(tmp_path, backbone=root / "backbone", detector=root / "detector")
    photo = next((root / "photos/red").iterdir())
    assert packed.caption(photo) == model.caption(photo)


def test_a_run_on_objects_alone_captions_by_their_mean(root, tmp_path, capsys):
    objects = root / "features/objects.npz"
    mmcap.prepare("table", root / "captions.csv", tmp_path / "data", objects=objects)
    keys = TINY | {"train.batch_size": 4, "train.max_epochs": 2, "train.select": "perplexity"}
    mmcap.train("elliott/mlm", tmp_path / "data", tmp_path / "run", keys)
    first, loaded = (
        mmcap.generate(tmp_path / "run", "val", n_best=1)[0],
        mmcap.load(tmp_path / "run"),
    )
    stored = np.load(objects)
    own = stored["features"][stored["image_id"] == first["image_id"]]
    for given in (root / "photos" / first["image_id"], {"image": own[0] * 0, "objects": own}):
        score = loaded.describe(given, n_best=1)[0]["n_best"][0]["score"]
        assert score == pytest.approx(first["n_best"][0]["score"], rel=1e-3)
    assert "mean of each image's objects" not in capsys.readouterr().err
    loaded.caption(own[0])
    assert "mean of each image's objects" in capsys.readouterr().err
