"""The paths that are meant for a GPU or TPU, held to the plain ones on the CPU."""

import jax
import numpy as np
import pytest
from formats import write
from helpers import TINY, last_state, metrics_of, random_model
from numpy.testing import assert_allclose

import mmcap
from mmcap.config.keys import TrainConfig
from mmcap.runs.checkpoints import Checkpoints
from mmcap.training import dispatch, loop
from mmcap.training.dispatch import make_steps, stacked
from mmcap.training.step import Settings, make_optimizer, make_step, placed


def change_in_one_step(name, **settings):
    model, params, batch = random_model(name)
    config, before = TrainConfig(optimizer="sgd", **settings), jax.tree.map(np.array, params)
    state = placed(params, make_optimizer(config).init(params), 0)
    state = make_step.__wrapped__(model, config)(
        state, Settings(np.uint32(0), np.float32(9)), batch
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.loss))} == {"float32"}
    return np.concatenate(jax.tree.leaves(jax.tree.map(np.subtract, state.params, before)), None)


def test_bfloat16_and_unrolling_make_nearly_the_same_update(monkeypatch):
    exact, rounded = (
        change_in_one_step("mat/mat"),
        change_in_one_step("mat/mat", precision="bfloat16"),
    )
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    assert_allclose(change_in_one_step("mat/mat"), exact, atol=1e-5)


def test_seeds_in_one_program_train_as_they_do_in_turn(data, tmp_path, monkeypatch):
    study = write(tmp_path / "s.yaml", "{systems: {m: elliott/mlm}, seeds: [0, 1, 2]}")
    overrides = TINY | {"train.max_epochs": 3, "train.optimizer": "sgd", "train.buckets": [[1, 12]]}
    mmcap.ablate(study, data, tmp_path / "turn", overrides, together=False)
    save, saves, groups = Checkpoints.save, [], []

    def failing_once(self, *state):
        saves.append(self)
        if len(saves) == 3:
            raise KeyboardInterrupt
        save(self, *state)

    monkeypatch.setattr(Checkpoints, "save", failing_once)
    monkeypatch.setattr(dispatch, "make_steps", lambda *a: groups.append(a[2]) or make_steps(*a))
    with pytest.raises(KeyboardInterrupt):
        mmcap.ablate(study, data, tmp_path / "together", overrides, together=True)
    mmcap.ablate(study, data, tmp_path / "together", overrides, together=True)
    # The seed that lost its first epoch catches up, in the same program.
    assert groups == [True] * 4 * 24
    for seed in range(3):
        runs = [tmp_path / way / f"runs/all-m-seed{seed}" for way in ("turn", "together")]
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *map(last_state, runs))
        assert metrics_of(runs[0]) == [pytest.approx(x, rel=1e-4) for x in metrics_of(runs[1])]


def test_the_program_stays_the_same_when_a_seed_stops(data, tmp_path, monkeypatch):
    study = write(tmp_path / "s.yaml", "{systems: {m: elliott/mlm}, seeds: [0, 1, 2]}")
    overrides = TINY | {"train.max_epochs": 3, "train.optimizer": "sgd", "train.buckets": [[1, 12]]}
    mmcap.ablate(study, data, tmp_path / "all", overrides, together=True)
    shapes = set()

    def spying(*arguments):
        def update(state, schedule, chunk):
            shapes.add((arguments, schedule.seed.shape, chunk.shares["tokens"].shape))
            return make_steps(*arguments)(state, schedule, chunk)

        return update

    def unfinished(trainers):
        return [one for one in trainers if len(one.progress.history) <= one.run.config.seed]

    monkeypatch.setattr(dispatch, "make_steps", spying)
    monkeypatch.setattr(loop, "_unfinished", unfinished)
    mmcap.ablate(study, data, tmp_path / "some", overrides, together=True)
    assert len(shapes) == 1
    for seed in range(3):
        whole, cut = (metrics_of(tmp_path / x / f"runs/all-m-seed{seed}") for x in ("all", "some"))
        assert cut == [pytest.approx(line, rel=1e-4) for line in whole[: seed + 1]]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_seed_in_one_program_has_its_own_learning_rate(precision):
    model, params, batch = random_model("elliott/mlm")
    config = TrainConfig(optimizer="sgd", precision=precision)
    one = jax.device_get(placed(params, make_optimizer(config).init(params), 0))
    state, both = stacked([one], 2), stacked([batch], 2, axis=1)
    settings = Settings(np.uint32([0, 0]), np.float32([1, 0.5]))
    after = make_step(model, config, True)(state, settings, both).params["output_bias"]
    full, half = np.asarray(after) - one.params["output_bias"][None]
    assert np.abs(full).min() > 0
    assert_allclose(half, full / 2, atol=1e-6)
