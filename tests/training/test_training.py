import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from formats import write
from helpers import SIZES, TINY, as_arguments, contents, invoke, losses_of, metrics_of, random_model
from numpy.testing import assert_allclose

import mmcap
from mmcap import MmcapError
from mmcap.config.keys import TrainConfig
from mmcap.data.store import Store
from mmcap.io.writing import locked
from mmcap.runs.checkpoints import Checkpoints
from mmcap.runs.metadata import Progress
from mmcap.runs.run import Run
from mmcap.training import loop, schedule
from mmcap.training.step import Settings, make_optimizer, make_step, placed

GERMAN = TINY | {"data.target": "de"}


def history_of(metric, bleus, perplexities):
    history = []
    for epoch, (bleu, perplexity) in enumerate(zip(bleus, perplexities, strict=True), 1):
        line = {"epoch": epoch, "val_bleu4": bleu, "val_perplexity": perplexity}
        history.append(line | {"best": schedule.improves(metric, line, history)})
    return history


def test_training_stops_only_when_bleu_and_perplexity_have_both_stalled():
    config = TrainConfig(patience=2)
    history = history_of("bleu4", [1, 5, 4, 4, 4, 4], [9, 8, 8.5, 7, 6, 6.5])
    assert [line["best"] for line in history] == [True, True, False, False, False, False]
    assert [schedule.is_finished(config, history[:n]) for n in range(7)] == [False] * 6 + [True]
    assert schedule.is_finished(replace(config, max_epochs=3), history[:3])
    by_perplexity = history_of("perplexity", [5, 1, 9], [9, 8, 8.5])
    assert [line["best"] for line in by_perplexity] == [True, True, False]


def test_the_rate_halves_after_each_epoch_whose_loss_stalls():
    history = [{"train_loss": loss} for loss in (4, 3, 2.99, 2.5, 2.6)]
    config = TrainConfig(learning_rate=0.1, halve_below=0.01)
    rates = [schedule.learning_rate(config, history[:n]) for n in range(6)]
    assert rates == [0.1, 0.1, 0.1, 0.05, 0.05, 0.025]
    assert schedule.learning_rate(TrainConfig(learning_rate=0.1), history) == 0.1


@pytest.mark.parametrize("name", ["elliott/mlm", "mat/mat"])
def test_two_devices_make_the_update_that_one_would(name):
    assert jax.local_device_count() == 2
    model, params, batch = random_model(name, "model.dropout=0")
    config = TrainConfig(optimizer="sgd", batch_size=4, l2=0.01)

    def loss(params, batch):
        nll = (losses_of(model, params, batch) * batch["weights"]).sum() / 4
        return nll + 0.01 * sum((leaf**2).sum() for leaf in jax.tree.leaves(params))

    grads = jax.jit(jax.grad(loss))(params, batch)
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    state = placed(params, make_optimizer(config).init(params), 0)
    state = make_step(model, config)(state, Settings(np.uint32(0), np.float32(0.1)), batch)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), state.params, expected)


def test_metrics_count_the_real_tokens_and_the_loss_falls(trained, data):
    run = trained("elliott/mlm")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    words = sum(len(texts[0].split()) for texts in Store(data).split("train").captions("de"))
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5]
    assert {line["train_tokens"] for line in lines} == {words + SIZES["train"]}
    assert all(line["train_seconds"] > 0 for line in lines)
    assert lines[-1]["train_loss"] < lines[0]["train_loss"] / 4


def test_the_best_and_the_two_latest_checkpoints_are_kept(tmp_path):
    checkpoints, history = Checkpoints(tmp_path), []
    for step, best in enumerate([True, True, False, False, False], 1):
        history.append({"epoch": step, "step": step, "best": best})
        checkpoints.save(step, {"w": np.float32([step])}, (np.int32(step),), Progress(history))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "4", "5"]
    assert checkpoints.params(2)["w"].tolist() == [2]
    assert checkpoints.history() == history


def test_a_finished_run_is_left_alone(trained, data):
    run = trained("elliott/mlm")
    before = contents(run)
    assert "val_bleu4" in invoke(
        "train", "elliott/mlm", "--data", data, "--out", run, *as_arguments(GERMAN)
    )
    assert contents(run) == before


def test_more_epochs_continue_a_run_exactly(trained, data, tmp_path):
    mmcap.train(
        "elliott/mlm", data, tmp_path, GERMAN | {"train.max_epochs": 2, "train.tensorboard": True}
    )
    mmcap.train("elliott/mlm", data, tmp_path, GERMAN)
    assert metrics_of(tmp_path) == metrics_of(trained("elliott/mlm"))


def test_resuming_with_other_settings_or_data_names_the_difference(trained, data, scenes, tmp_path):
    run = trained("elliott/mlm")
    with pytest.raises(MmcapError, match=r"model.hidden=32 \(now 8\)"):
        mmcap.train("elliott/mlm", data, run, GERMAN | {"model.hidden": 8})
    mmcap.prepare("multi30k", scenes, tmp_path, features=scenes)
    with pytest.raises(MmcapError, match="another data set"):
        mmcap.train("elliott/mlm", tmp_path, run, GERMAN)
    with pytest.raises(MmcapError, match="not an mmcap run"):
        mmcap.train("elliott/mlm", data, tmp_path, GERMAN)


def test_a_second_trainer_is_refused(trained, data):
    run = trained("elliott/mlm")
    with locked(run, "held"), pytest.raises(MmcapError, match="another process"):
        mmcap.train("elliott/mlm", data, run, GERMAN)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("elliott/mlm", {}, "Prepare it with --features"),
        ("elliott/mlm_to_lm", {}, "Prepare it with --features"),
        ("elliott/lm", {"data.target": "fr"}, "unknown data.target 'fr'"),
        ("elliott/lm", {"data.min_count": 10**6}, "Lower data.min_count"),
        ("elliott/lm_to_lm", {"data.source": "en", "data.target": "en"}, "both 'en'"),
        ("mat/mat", {"source_model": "elliott/lm"}, "no source sentence"),
    ],
)
def test_a_run_that_cannot_train_leaves_no_folder(scenes, tmp_path, config, overrides, message):
    mmcap.prepare("multi30k", scenes, tmp_path / "data")
    with pytest.raises(MmcapError, match=message):
        mmcap.train(config, tmp_path / "data", tmp_path / "run", overrides)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_vocabulary_comes_from_training_alone_and_divergence_stops(scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "scenes")
    (folder / "task1/raw/val.de").write_text("Ein Zebra\n" * SIZES["val"])
    mmcap.prepare("multi30k", folder, tmp_path / "data", features=folder)
    with pytest.raises(MmcapError, match="diverged in epoch 1"):
        mmcap.train(
            "elliott/mlm",
            tmp_path / "data",
            tmp_path / "run",
            GERMAN | {"train.learning_rate": 1e38},
        )
    run = Run(tmp_path / "run")
    assert "hund" in run.vocabulary
    assert "zebra" not in run.vocabulary
    with pytest.raises(MmcapError, match="no checkpoint yet"):
        mmcap.load(run.path)


@pytest.mark.slow
def test_the_sgd_recipe_survives_its_first_steps_on_real_captions(real, tmp_path):
    folder = real / "flickr8k/features"
    lines = (folder.parent / "Flickr8k.token.txt").read_text().splitlines()[:4000]
    write(tmp_path / "in/Flickr8k.token.txt", lines)
    features = {"features": folder / "dinov2-small.npy", "feature_ids": folder / "images.txt"}
    objects = folder / "dinov2-small-objects.npz"
    mmcap.prepare("flickr", tmp_path / "in", tmp_path / "data", objects=objects, **features)
    brief = {"model.hidden": 256, "train.max_epochs": 1, "train.buckets": [[8, 30]]}
    best = mmcap.train("mat/mat", tmp_path / "data", tmp_path / "run", brief)
    assert best["train_loss"] < np.log(len(Run(tmp_path / "run").vocabulary))


def test_what_exceeds_the_last_bucket_is_cut_and_reported(data, tmp_path, capsys):
    overrides = GERMAN | {"train.buckets": [[2, 5]], "train.max_epochs": 1}
    best = mmcap.train("mat/mat", data, tmp_path, overrides)
    said = capsys.readouterr().err
    assert "keep only their 1 best objects" in said
    assert "600 of 600 training captions are cut after 5 tokens" in said
    assert best["train_tokens"] == 600 * 6


def test_a_given_source_model_travels_in_the_run_and_is_untouched(trained, data, tmp_path):
    whole = trained("elliott/mlm_to_lm")
    source = shutil.copytree(whole / "source", tmp_path / "source")
    before = contents(source)
    mmcap.train("elliott/mlm_to_lm", data, tmp_path / "run", GERMAN, source_run=source)
    assert contents(source) == before
    inside, given = (mmcap.load(x).params for x in (tmp_path / "run/source", source))
    jax.tree.map(np.testing.assert_array_equal, inside, given)
    assert metrics_of(tmp_path / "run") == metrics_of(whole)
    shutil.rmtree(source)
    assert mmcap.evaluate(tmp_path / "run", "test") == mmcap.evaluate(whole, "test")
    with pytest.raises(MmcapError, match="must write 'en'"):
        mmcap.train(
            "elliott/mlm_to_lm", data, tmp_path / "no", GERMAN, source_run=trained("elliott/mlm")
        )


def test_a_half_trained_source_model_is_finished_before_it_is_read(trained, data, tmp_path):
    whole = trained("elliott/mlm_to_lm")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_report", Mock(side_effect=KeyboardInterrupt))
        mmcap.train("elliott/mlm_to_lm", data, tmp_path, GERMAN)
    assert len(metrics_of(tmp_path / "source")) == 1
    mmcap.train("elliott/mlm_to_lm", data, tmp_path, GERMAN, source_run=whole / "source")
    assert metrics_of(tmp_path) == metrics_of(whole)


def test_the_scale_of_the_features_changes_nothing(trained, scenes, tmp_path):
    features = np.load(scenes / "features.npy")
    np.save(tmp_path / "large.npy", features * 256)
    mmcap.prepare(
        "multi30k",
        scenes,
        tmp_path / "data",
        features=tmp_path / "large.npy",
        feature_ids=scenes / "images.txt",
    )
    mmcap.train("elliott/mlm", tmp_path / "data", tmp_path / "run", GERMAN)
    assert metrics_of(tmp_path / "run") == metrics_of(trained("elliott/mlm"))
    assert Run(tmp_path / "run").metadata.scalings["image"].scale == pytest.approx(
        256 * np.sqrt(features[:600].var(axis=0).sum()) / 8
    )
