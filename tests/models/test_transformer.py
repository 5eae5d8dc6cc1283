"""The Transformer through the shared trainer, search and export, and the recipe's own options."""

import json

import jax
import numpy as np
import pytest
from helpers import TINY, metrics_of, random_model
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.config.keys import TrainConfig
from mmcap.data.store import Store
from mmcap.distributed import devices
from mmcap.training.step import Settings, make_optimizer, make_step, mixed_tokens, placed

SMALL = TINY | {
    "model.layers": 1,
    "model.objects": True,
    "model.image": True,
    "data.subwords": None,
    "data.min_count": 1,
    "train.accumulate": 2,
    "train.warmup_steps": 10,
    "train.max_epochs": 8,
    "train.select": "bleu4",
    "train.buckets": [[8, 12]],
    "train.scheduled_sampling": 0.1,
}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("transformer")
    mmcap.train("transformer/tiny", data, out, SMALL)
    return out


def test_it_learns_to_read_its_source(run):
    assert mmcap.evaluate(run, "test")["bleu4"] > 60
    assert mmcap.evaluate(run, "test", shuffle="source", without="image")["bleu4"] < 30


def test_it_joins_an_ensemble_with_the_translator(run, data, tmp_path):
    keys = {k: x for k, x in SMALL.items() if k != "train.scheduled_sampling"}
    mmcap.train("translator/multimodal", data, tmp_path, keys | {"train.max_epochs": 1})
    scores = mmcap.evaluate([run, tmp_path], "test", beam=2, metrics=["bleu4"])
    assert "ensemble:2" in scores["signature"]
    assert scores["bleu4"] > 30


@pytest.mark.parametrize("options", [{"beam": 2}, {"seed": 1, "temperature": 2.0}])
def test_batches_searched_at_once_give_the_captions_of_batches_in_turn(run, monkeypatch, options):
    def captions(threads):
        monkeypatch.setattr(devices, "batches_at_once", lambda most: threads)
        return mmcap.generate(run, "test", batch_size=2, **options)

    in_turn = captions(1)
    assert len({one["caption"] for one in in_turn}) > 8
    assert captions(3) == in_turn


def test_it_trains_self_critically(run, data, tmp_path):
    keys = SMALL | {"train.self_critical": 2, "train.label_smoothing": 0, "train.max_epochs": 1}
    keys |= {"train.learning_rate": 1e-4, "train.batch_size": 100}
    with pytest.raises(MmcapError, match="scheduled_sampling=0"):
        mmcap.train("transformer/tiny", data, tmp_path, keys, init=run)
    mmcap.train(
        "transformer/tiny", data, tmp_path, keys | {"train.scheduled_sampling": 0}, init=run
    )
    assert metrics_of(tmp_path)[0]["train_reward"] > 100


def test_its_export_writes_the_same_captions(run, data, tmp_path):
    mmcap.export(run, tmp_path, without="image", beam=2)
    vocabulary, split = mmcap.load(run).vocabulary, Store(data).split("test")
    ids = [vocabulary.encode(own[0])[:-1] for own in split.captions("en")]
    exported = jax.export.deserialize(bytearray((tmp_path / "search.jax").read_bytes()))
    rows = exported.call({"source": np.int32([row + [0] * (12 - len(row)) for row in ids])})
    expected = mmcap.generate(run, "test", without="image", beam=2)
    assert list(map(vocabulary.decode, rows)) == [one["caption"] for one in expected]
    assert json.loads((tmp_path / "export.json").read_text())["without"] == "image"


def test_two_accumulated_batches_make_the_update_of_one_twice_as_large():
    model, params, batch = random_model("elliott/mlm", "model.dropout=0")

    def after(batches, **keys):
        config = TrainConfig(optimizer="sgd", clip_norm=0.5, **keys)
        state = placed(jax.device_get(params), make_optimizer(config).init(params), 0)
        for one in batches:
            state = make_step(model, config)(state, Settings(np.uint32(0), np.float32(1)), one)
        return jax.device_get(state.params)

    halves = [{name: x[rows] for name, x in batch.items()} for rows in (slice(2), slice(2, 4))]
    jax.tree.map(assert_array_equal, after(halves[:1], batch_size=2, accumulate=2), params)
    accumulated, whole = after(halves, batch_size=2, accumulate=2), after([batch], batch_size=4)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), accumulated, whole)
    assert np.abs(whole["output_bias"] - params["output_bias"]).max() > 0.01


@pytest.mark.parametrize(("step", "share"), [(0, 0.06), (4, 0.3), (50, 0.6)])
def test_scheduled_sampling_reads_a_rising_share_of_the_models_own_tokens(step, share):
    model, params, _ = random_model("elliott/lm")
    params["output_bias"] = params["output_bias"].at[8].set(99)  # it always predicts token 8
    tokens = np.tile(np.int32([1, 5, 6, 7, 0]), (2000, 1))
    config = TrainConfig(scheduled_sampling=0.6, scheduled_sampling_steps=10)
    mixed = mixed_tokens(model, config, params, {"tokens": tokens}, step, jax.random.key(0))
    assert ((mixed == tokens) | (mixed == 8)).all()
    assert_allclose((mixed == 8).mean(axis=0), [0, share, share, share, 0], atol=0.03)
