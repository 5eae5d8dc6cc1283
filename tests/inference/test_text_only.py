"""Training from captions without photographs, and scoring captions without references."""

import csv
import json

import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
from formats import write, write_csv
from helpers import ROOT, cosines, invoke, last_state
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import Ridge

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Recipe, Store
from mmcap.inference import embed
from mmcap.inference.pack import recall_weights
from mmcap.models.layers import Recall
from mmcap.runs.run import Run
from mmcap.training.task_data import feed_for, training_data
from mmcap.vision.sentences import Bridge, SentenceEncoder

COLOURS = ["red", "green", "blue", "yellow"]
SMALL = {
    "model.hidden": 32,
    "model.dropout": 0,
    "data.min_count": 1,
    "data.text_noise": 0.3,
    "train.batch_size": 8,
    "train.learning_rate": 0.02,
    "train.max_epochs": 6,
    "train.select": "perplexity",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A tiny SigLIP, photographs of four colours with their captions, and more captions."""
    folder = tmp_path_factory.mktemp("text_only")
    networks.siglip(folder / "siglip")
    (folder / "photos").mkdir()
    rows = [("image", "caption", "split")]
    for number in range(68):
        colour, split = COLOURS[number % 4], "train" if number < 64 else "val"
        Image.new("RGB", (32, 32), colour).save(folder / f"photos/{number}.png")
        rows.append((f"{number}.png", f"{colour} dog", split))
    write_csv(folder / "pairs.csv", rows)
    mmcap.extract(folder / "photos", folder / "features", backbone=folder / "siglip")
    mmcap.prepare("table", folder / "pairs.csv", folder / "pairs", features=folder / "features")
    more = [(f"t{n}", f"{COLOURS[n % 4]} dog", "train" if n < 96 else "val") for n in range(100)]
    write_csv(folder / "text.csv", [rows[0], *more])
    mmcap.prepare("table", folder / "text.csv", folder / "text")
    invoke("embed", folder / "text", "--pairs", folder / "pairs", "--out", folder / "embedded")
    mmcap.train("elliott/mlm", folder / "embedded", folder / "run", SMALL)
    return folder


def test_the_bridge_is_ridge_regression_around_a_multiple_of_the_identity():
    random = np.random.default_rng(0)
    x = random.normal(1, 0.3, (50, 6))
    y = x @ random.normal(size=(6, 6)) + random.normal(2, 0.1, (50, 6))
    slope = np.polyfit((x - x.mean(0)).ravel(), (y - y.mean(0)).ravel(), 1)[0]
    expected = Ridge(2.0).fit(x, y - slope * x).predict(x) + slope * x
    assert_allclose(Bridge.fit(x, y)(x), expected, atol=2e-3)


def test_a_model_that_saw_only_captions_describes_photographs(home):
    photos = [home / f"photos/{number}.png" for number in range(4)]
    assert mmcap.load(home / "run").caption(photos) == [f"{colour} dog" for colour in COLOURS]


def test_scores_on_vectors_from_text_say_so(home, capsys):
    assert "features:from-text" in mmcap.evaluate(home / "run", "val")["signature"]
    assert "made from its references" in capsys.readouterr().err
    assert "from-text" not in mmcap.evaluate(home / "run", "val", data=home / "pairs")["signature"]
    assert "made from the captions" in " ".join(mmcap.inspect(home / "embedded")["warnings"])
    with pytest.raises(MmcapError, match="no features of photographs"):
        mmcap.match({"t0": "red dog"}, home / "embedded")


def test_noise_reaches_vectors_from_text_alone_and_every_loader_adds_the_same(home, tmp_path):
    sets, keys = [home / "pairs", home / "embedded"], SMALL | {"train.max_epochs": 1}
    runs = {"noisy": {}, "resident": {"train.resident": True}, "noisier": {"data.text_noise": 1}}
    for name, own in runs.items():
        mmcap.train("elliott/mlm", sets, tmp_path / name, keys | own)
    noisy, resident, noisier = (last_state(tmp_path / name)["output_bias"] for name in runs)
    assert_array_equal(noisy, resident)
    assert np.abs(noisy - noisier).max() > 1e-3
    run = mmcap.load(tmp_path / "noisier")
    feed = feed_for(run, training_data(run.config, list(map(Store, sets))))
    deviation = np.float32(8 / np.sqrt(32))  # of one of 32 features, in vectors of length 8
    for step, batch in enumerate(feed.epoch(1)):
        assert set(batch["image_noise"]) == {deviation * feed.part_of(step)}
    critical = keys | {"train.self_critical": 2, "train.learning_rate": 1e-4}
    mmcap.train("elliott/mlm", sets, tmp_path / "critical", critical, init=home / "run")
    assert Run(tmp_path / "critical").history()[0]["train_reward"] > 0


def test_an_interrupted_embedding_resumes(home, tmp_path, monkeypatch):
    lines = [f"a {word} {colour}" for colour in COLOURS for word in ("fox", "dog", "lazy fox")]
    path = write(tmp_path / "lines.TXT", ["\ufeff" + lines[0], "", *lines[1:], lines[0]])
    whole = mmcap.embed(path, tmp_path / "whole", pairs=home / "pairs")
    assert [(x["name"], x["images"]) for x in whole["splits"]] == [("train", 10), ("val", 2)]
    call, seen = SentenceEncoder.__call__, []

    def dying(self, sentences):
        if sentences[0].startswith("a "):
            if len(seen) == 8 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                raise KeyboardInterrupt
            seen.extend(sentences)
        return call(self, sentences)

    monkeypatch.setattr(embed, "_PART", 4)
    monkeypatch.setattr(SentenceEncoder, "__call__", dying)
    with pytest.raises(KeyboardInterrupt):
        mmcap.embed(path, tmp_path / "out", pairs=home / "pairs")
    assert not (tmp_path / "out").exists()
    mmcap.embed(path, tmp_path / "out", pairs=home / "pairs")
    assert sorted(seen) == sorted(lines)
    assert not list(tmp_path.glob(".*"))
    assert_allclose(*(Store(tmp_path / x).arrays["image"] for x in ("out", "whole")), atol=1e-3)


def test_what_cannot_be_embedded_is_named(home, tmp_path):
    mmcap.prepare("table", home / "text.csv", tmp_path / "german", lang="de")
    pairs = {"pairs": home / "pairs"}
    for captions, options, message in [
        (home / "text.csv", pairs, "neither a data set nor a .txt"),
        (write(tmp_path / "tabs.txt", ["one\ta dog"]), pairs, "has a tab"),
        (write(tmp_path / "kaggle.txt", ["image,caption", "1.jpg,A dog."]), pairs, "is a table"),
        (write(tmp_path / "empty.txt", [" "]), pairs, "has no captions"),
        (tmp_path / "german", pairs, "no 'en' captions"),
        (home / "text", {"pairs": home / "text"}, "no features of photographs"),
        (home / "text", {"backbone": home / "siglip"}, "with --pairs"),
    ]:
        with pytest.raises(MmcapError, match=message):
            mmcap.embed(captions, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
    with pytest.raises(MmcapError, match="exists"):
        mmcap.embed(home / "text", home / "pairs", **pairs)


def test_a_version_2_data_set_opens_whole():
    data = Store(ROOT / "tests/frozen/v2/from_text")
    assert (data.manifest["version"], data.origin.from_text) == (2, True)
    assert data.arrays["image"].shape == data.arrays["sentence"].shape == (3, 768)
    assert sum(len(split.captions("en")) for split in data.all_splits()) == 3


def test_the_match_is_the_cosine_of_the_two_vectors(home, tmp_path):
    entries = [("2.png", "the fox"), ("1", "a lazy dog"), ("2.png", "over")]
    results = write_csv(tmp_path / "results.csv", [("image_id", "caption"), *entries])
    photos = Store(home / "pairs").arrays["image"][[2, 1, 2]]
    texts = SentenceEncoder(Recipe(str(home / "siglip")))([text for _, text in entries])
    expected = 100 * cosines(texts, photos)
    assert np.ptp(expected) > 1
    each = ["--per-image", tmp_path / "each.json", "--intervals", "--json"]
    scores = json.loads(invoke("match", results, "--images", home / "pairs", *each))
    assert scores["siglip_cosine"] == pytest.approx(expected.mean(), abs=1e-3)
    assert scores["siglip_cosine_low"] < scores["siglip_cosine_high"]
    assert scores["images"] == 2
    rows = json.loads((tmp_path / "each.json").read_text())
    assert [row["siglip_cosine"] for row in rows] == pytest.approx(expected, abs=1e-3)
    looked = mmcap.match(results, home / "photos", backbone=home / "siglip")
    assert looked["siglip_cosine"] == pytest.approx(expected.mean(), abs=0.02)
    with pytest.raises(MmcapError, match="no photograph for"):
        mmcap.match({"other.png": "a dog"}, home / "pairs")
    with pytest.raises(MmcapError, match="no photograph for"):
        mmcap.match({"elsewhere/2.png": "a dog"}, home / "photos")
    with pytest.raises(MmcapError, match="no image ids"):
        mmcap.match(["a dog"], home / "pairs")


def test_match_reads_the_columns_that_are_named(home, tmp_path):
    table = write_csv(tmp_path / "t.csv", [("x", "y", "z"), ("the fox", "2.png", "a lazy dog")])
    columns = ["--results-column", "z", "--results-image-column", "y", "--json"]
    scores = json.loads(invoke("match", table, "--images", home / "pairs", *columns))
    assert scores == mmcap.match({"2.png": "a lazy dog"}, home / "pairs")


def test_caption_gives_the_same_match(home, tmp_path):
    write(broken := tmp_path / "broken.png", ["not a picture"])
    photos = [broken, home / "photos/0.png", home / "photos/1.png"]
    failed, *found = mmcap.caption(photos, model=home / "run", match=True, n_best=2)
    assert "siglip_cosine" not in failed
    for name, result in zip(("0.png", "1.png"), found, strict=True):
        for entry in (result, *result["n_best"]):
            expected = mmcap.match({name: entry["caption"]}, home / "pairs")["siglip_cosine"]
            assert entry["siglip_cosine"] == pytest.approx(expected, abs=0.02)
    line = invoke("caption", photos[1], "--model", home / "run", "--match")
    assert line == f"red dog\t{found[0]['siglip_cosine']:.2f}\n"
    mmcap.caption(photos[1], model=home / "run", match=True, out=tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert float(row["siglip_cosine"]) == pytest.approx(found[0]["siglip_cosine"], abs=1e-3)


def test_a_model_on_other_features_has_no_match(trained):
    with pytest.raises(MmcapError, match="mmcap match"):
        mmcap.load(trained("elliott/mlm")).describe(np.ones(32), match=True)


def test_recall_mixes_in_the_images_of_the_captions_that_match():
    random = np.random.default_rng(0)
    sentences, photos = random.normal(0.1, 0.05, (40, 6)), random.normal(0, 0.1, (3, 6))
    images = sentences @ random.normal(size=(6, 6)) + 0.3
    shares, mean = softmax(photos @ sentences.T / 0.008, axis=1), images.mean(axis=0)
    expected = mean + 0.5 * (photos - mean) + 0.7 * (shares @ images - mean)
    params = jax.tree.map(jnp.asarray, recall_weights(sentences, images, scale=0.25))
    found = Recall(40).apply({"params": params}, jnp.asarray(photos / 0.25))
    assert_allclose(found, expected / 0.25, atol=1e-4)


def test_a_run_that_remembers_captions_decodes_packs_and_starts_another(home, tmp_path):
    keys = SMALL | {"data.subwords": None}
    keys |= {"train.warmup_steps": 0, "train.average": None, "train.max_epochs": 3}
    plain, out, text = tmp_path / "plain", tmp_path / "out", home / "embedded"
    mmcap.train("translator/everyday", text, plain, keys)
    assert "96 captions" in invoke("remember", plain, "--data", text, "--out", out)
    mmcap.pack(out, tmp_path / "packed")
    photos = [home / f"photos/{number}.png" for number in range(4)]
    options = {"backbone": home / "siglip", "mean_logprob": True}
    before, after, packed = (
        [x["mean_logprob"] for x in mmcap.caption(photos, model=run, **options)]
        for run in (plain, out, tmp_path / "packed")
    )
    assert packed == pytest.approx(after, abs=0.01)
    assert after != pytest.approx(before, abs=1e-4)
    with pytest.raises(MmcapError, match="training stores no captions"):
        mmcap.train(out / "config.yaml", text, tmp_path / "again")
    mmcap.train("translator/everyday", text, tmp_path / "again", keys, init=out)
    kept = mmcap.load(tmp_path / "again", checkpoint="last").params["recall"]
    jax.tree.map(np.testing.assert_array_equal, kept, mmcap.load(out).params["recall"])
    more = ["remember", tmp_path / "again", "--data", text, "--out"]
    assert "96 captions" in invoke(*more, tmp_path / "anew", "--forget")
    assert "192 captions" in invoke(*more, tmp_path / "twice")
    codes = mmcap.load(tmp_path / "twice").params["recall"]["codes"]
    assert_allclose(codes[96:], codes[:96], atol=1e-4)
    for run, data, message in [
        (plain, home / "pairs", "no vectors"),
        (home / "run", text, "no trans"),
    ]:
        with pytest.raises(MmcapError, match=message):
            mmcap.remember(run, data, tmp_path / "refused")
