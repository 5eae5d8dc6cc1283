"""Schedules, averaging, starting from another run, and self-critical training."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from formats import write
from helpers import TINY, last_state, metrics_of, random_model
from numpy.testing import assert_allclose, assert_array_equal
from pycocoevalcap.cider.cider import Cider as ReferenceCider

import mmcap
from mmcap import MmcapError
from mmcap.config.keys import TrainConfig
from mmcap.data.store import Store
from mmcap.runs.run import Run
from mmcap.text.ptb import tokenize
from mmcap.text.vocabulary import SpecialTokens
from mmcap.training import loop, schedule
from mmcap.training.self_critical import ScstSampler
from mmcap.training.step import Settings, make_optimizer, make_step, placed
from mmcap.training.task_data import feed_for, training_data

PAD, _, EOS, _ = SpecialTokens()
GERMAN = TINY | {"data.target": "de"}
CRITICAL = GERMAN | {"train.self_critical": 4, "train.learning_rate": 0.003, "train.average": 0.9}


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("none", lambda _: 1),
        ("linear", optax.linear_schedule(1, 0, 26)),
        ("cosine", optax.cosine_decay_schedule(1, 26)),
        ("inverse_sqrt", lambda step: (4 / (step + 5)) ** 0.5),
    ],
)
def test_the_rate_warms_up_and_then_decays(decay, expected):
    config = TrainConfig(warmup_steps=4, decay=decay, max_epochs=3)
    shares = [schedule.rate_share(config, step, 10) for step in range(30)]
    assert_allclose(shares, [0.25, 0.5, 0.75, 1, *map(expected, range(26))], atol=1e-6)


def test_the_average_follows_the_weights_and_decay_spares_the_biases():
    model, params, batch = random_model("elliott/mlm")
    config = TrainConfig(optimizer="sgd", average=0.2, weight_decay=0.5)
    first = average = jax.device_get(params)
    state = placed(params, make_optimizer(config).init(params), 0, first)
    for keep in (1 / 10, 2 / 11, 0.2):
        settings = Settings(np.uint32(0), np.float32(0.2))
        state = make_step(model, config)(state, settings, batch | {"weights": 0 * batch["weights"]})
        now = jax.device_get(state.params)
        average = jax.tree.map(lambda a, b, keep=keep: keep * a + (1 - keep) * b, average, now)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), state.stored[0], average)
    assert_allclose(now["embedding"], first["embedding"] * 0.9**3, rtol=1e-5)
    assert_array_equal(now["output_bias"], first["output_bias"])


def test_any_metric_can_pick_the_best_epoch(data, tmp_path, monkeypatch):
    overrides = GERMAN | {"train.select": "chrf", "train.max_epochs": 3}
    best = mmcap.train("elliott/mlm", data, tmp_path / "run", overrides)
    assert best["val_chrf"] == max(line["val_chrf"] for line in metrics_of(tmp_path / "run"))
    scores = mmcap.evaluate(tmp_path / "run", "val", metrics="chrf", lowercase=True)
    assert scores["chrf"] == best["val_chrf"]
    monkeypatch.setenv("MMCAP_JAVA", "absent")
    with pytest.raises(MmcapError, match="has no meteor"):
        mmcap.train("elliott/mlm", data, tmp_path / "other", overrides | {"train.select": "meteor"})
    assert not metrics_of(tmp_path / "other")


def test_a_run_starts_from_another_on_data_with_new_words(trained, data, scenes, tmp_path, capsys):
    parent, rows = Run(trained("elliott/mlm")), ["image,split,caption"]
    for split in Store(data).all_splits():
        for image, (text,) in zip(split.ids, split.captions("de"), strict=True):
            rows.append(f"{image},{split.name},{text.replace('Hund', 'Dackel')}")
    table, new = write(tmp_path / "new.csv", "\n".join(rows)), tmp_path / "new"
    mmcap.prepare("table", table, new, lang="de", features=scenes)
    brief = GERMAN | {"train.max_epochs": 1}
    tuned = mmcap.train("elliott/mlm", new, tmp_path / "run", brief, init=parent.path)
    assert (
        tuned["val_bleu4"]
        > mmcap.train("elliott/mlm", new, tmp_path / "fresh", brief)["val_bleu4"] + 20
    )
    run = Run(tmp_path / "run")
    assert run.vocabulary.words == (*parent.vocabulary.words, "dackel")
    start, old = run.checkpoints.params(0), parent.params()[0]
    jax.tree.map(lambda ours, theirs: assert_array_equal(ours[: len(theirs)], theirs), start, old)
    assert any("dackel" in result["caption"] for result in mmcap.generate(run.path, "test"))
    mmcap.train("elliott/mlm", new, run.path, GERMAN | {"train.max_epochs": 2}, init="gone")
    assert "--init gone is ignored" in capsys.readouterr().err
    assert [line["epoch"] for line in metrics_of(run.path)] == [1, 2]


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [(config, {"model.hidden": 8}, "has the shape") for config in ("elliott/mlm", "mat/mat")],
)
def test_starting_from_another_shape_is_refused(
    trained, data, tmp_path, config, overrides, message
):
    with pytest.raises(MmcapError, match=message):
        mmcap.train(config, data, tmp_path / "run", GERMAN | overrides, init=trained("elliott/mlm"))
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def weak(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("weak")
    mmcap.train("elliott/mlm", data, out, GERMAN | {"train.max_epochs": 2})
    return out


@pytest.fixture(scope="module")
def critical(data, weak, tmp_path_factory):
    out = tmp_path_factory.mktemp("critical")
    mmcap.train("elliott/mlm", data, out, CRITICAL | {"train.max_epochs": 3}, init=weak)
    return out


def test_self_critical_training_raises_the_reward_and_cider(weak, critical):
    rewards = [line["train_reward"] for line in metrics_of(critical)]
    assert rewards == sorted(rewards)
    before, after = (
        mmcap.evaluate(run, "train", metrics="cider,mid_phrase") for run in (weak, critical)
    )
    assert after["cider"] > before["cider"] + 20
    assert after["mid_phrase"] == 0


def test_self_critical_training_suits_its_defaults_to_the_starting_model(data, tmp_path):
    start, out, brief = tmp_path / "start", tmp_path / "run", {"train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, start, GERMAN | brief | {"train.label_smoothing": 0.1})
    for _ in range(2):  # the second call resumes
        mmcap.train("elliott/mlm", data, out, CRITICAL | brief, init=start)
    settings = mmcap.load(out).config.train
    assert (settings.reward_full_stop, settings.candidates) == (True, "beam")


def test_the_reward_is_cider_d_with_eos_as_a_word(critical, data):
    run = mmcap.load(critical)
    (part,) = training_data(run.config, [Store(data)])
    rows = [run.vocabulary.encode(own[0]) for own in part.captions]
    rows = [
        row if n % 3 == 0 else [*row[:-2], EOS] if n % 3 == 1 else row[:-1]
        for n, row in enumerate(rows)
    ]
    tokens = np.array([[row + [PAD] * (12 - len(row))] for row in rows])
    references = {
        n: [" ".join([*tokenize(own[0]), "<eos>"])] for n, own in enumerate(part.captions)
    }
    captions = {n: [" ".join(run.vocabulary.tokens[k] for k in row)] for n, row in enumerate(rows)}
    rewards = ScstSampler(run, [part]).rewards(tokens, 0, np.arange(len(rows)))
    assert_allclose(rewards[:, 0], ReferenceCider().compute_score(references, captions)[1])


def test_the_reward_can_count_the_full_stop(data):
    run = mmcap.load("translator-en-de")
    (part,) = training_data(run.config, [Store(data)])
    (text,) = part.captions[0]
    whole, bare = (run.vocabulary.encode(x) for x in (text, text.removesuffix(".")))
    job = np.array([[whole, [*bare, PAD]]]), 0, np.zeros(1, int)
    run = replace(run, config=replace(run.config, train=TrainConfig(self_critical=2)))
    assert_allclose(ScstSampler(run, [part]).rewards(*job), 10)  # CIDEr-D's highest
    train = TrainConfig(self_critical=2, reward_full_stop=True)
    run = replace(run, config=replace(run.config, train=train))
    with_stop, without = ScstSampler(run, [part]).rewards(*job)[0]
    assert without < 9 < with_stop == pytest.approx(10)


def test_a_samples_weight_is_its_advantage_over_the_others_of_its_image(critical, data):
    run = mmcap.load(critical)
    parts = training_data(run.config, [Store(data)])
    sampler, given = ScstSampler(run, parts), next(feed_for(run, parts).epoch(1))
    batch, tallies = sampler(run, given, 0, (1, 0))
    images, samples = given["index"], batch["targets"].reshape(26, 4, -1)
    rewards = sampler.rewards(samples, 0, np.maximum(images, 0)) * (images >= 0)[:, None]
    advantage = rewards - (rewards.sum(axis=1, keepdims=True) - rewards) / 3
    assert advantage.any()
    expected = advantage[..., None] / 4 * (samples != PAD)
    assert_allclose(batch["weights"].reshape(samples.shape), expected, atol=1e-6)
    assert_array_equal(batch["image"][::4], given["image"])
    assert tallies["samples"] == 100  # the row that fills the second device does not count


def test_the_candidates_can_be_the_hypotheses_of_a_beam(weak, data, tmp_path):
    overrides = CRITICAL | {"train.candidates": "beam", "train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, tmp_path, overrides, init=weak)
    run = mmcap.load(tmp_path)
    parts = training_data(run.config, [Store(data)])
    given = next(feed_for(run, parts).epoch(1))
    targets = ScstSampler(run, parts)(run, given, 0, (1, 0))[0]["targets"].reshape(26, 4, -1)
    searched = mmcap.generate(tmp_path, "train", beam=4, n_best=4)
    for image, own in zip(given["index"][:25], targets.tolist(), strict=False):
        expected = [one["caption"] for one in searched[image]["n_best"]]
        assert list(map(run.vocabulary.decode, own)) == expected


def test_an_interrupted_self_critical_run_resumes_exactly(
    weak, critical, data, tmp_path, monkeypatch
):
    job, train_epoch = (
        ("elliott/mlm", data, tmp_path, CRITICAL | {"train.max_epochs": 3}),
        loop.train_epoch,
    )

    def stopping_early(trainers, *_):
        monkeypatch.setattr(loop, "train_epoch", lambda *_: 1 / 0)
        return train_epoch(trainers, lambda: True)

    monkeypatch.setattr(loop, "train_epoch", stopping_early)
    with pytest.raises(ZeroDivisionError):
        mmcap.train(*job, init=weak)
    monkeypatch.undo()
    mmcap.train(*job)
    jax.tree.map(assert_array_equal, last_state(tmp_path), last_state(critical))
    resumed, unbroken = metrics_of(tmp_path), metrics_of(critical)
    assert resumed[0].pop("start") == unbroken[0].pop("start")
    assert resumed == [pytest.approx(line) for line in unbroken]
