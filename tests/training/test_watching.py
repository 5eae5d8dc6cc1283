"""Callbacks, TensorBoard, and the validation of the weights that a run starts from."""

import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, SIZES, TINY, as_arguments, last_state, metrics_of, random_model
from numpy.testing import assert_array_equal

import mmcap
from mmcap.config.keys import TrainConfig
from mmcap.runs.run import Run
from mmcap.training import schedule
from mmcap.training.step import Settings, make_optimizer, make_step, placed

CONFIG, GERMAN = "elliott/mlm", TINY | {"data.target": "de"}


class Recording(mmcap.Callback):
    def __init__(self):
        self.steps, self.validations, self.ends = [], [], []

    def on_step(self, run, metrics):
        self.steps.append(metrics)

    def on_validation(self, run, metrics, captions):
        self.validations.append((metrics, captions))

    def on_end(self, run, best):
        self.ends.append((run, best))


def test_callbacks_see_the_run_and_do_not_change_it(trained, data, tmp_path):
    seen, keys = Recording(), GERMAN | {"train.log_every": 1}
    best = mmcap.train(CONFIG, data, tmp_path, keys, callbacks=[seen])
    jax.tree.map(assert_array_equal, last_state(tmp_path), last_state(trained(CONFIG)))
    history = Run(tmp_path).history()
    assert [(x["epoch"], x["step"]) for x in seen.steps] == [
        (n // 24 + 1, n + 1) for n in range(120)
    ]
    assert [line for line, _ in seen.validations] == history
    assert seen.ends == [(tmp_path, best)]
    _, captions = seen.validations[best["epoch"] - 1]
    assert [{key: one[key] for key in ("image_id", "caption")} for one in captions] == (
        mmcap.generate(tmp_path, "val")
    )
    for line in history:
        losses = [x["loss"] for x in seen.steps if x["epoch"] == line["epoch"]]
        assert np.mean(losses) == pytest.approx(line["train_loss"], rel=0.1)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"train.log_every": 10}, [10, 20, 24, 30, 40, 48]),
        ({"train.log_every": 10, "train.steps_per_dispatch": 7}, [14, 21, 24, 31, 45, 48]),
        ({}, [24, 48]),
    ],
)
def test_steps_are_reported_after_whole_dispatches(data, tmp_path, keys, steps):
    seen, keys = Recording(), keys | {"train.max_epochs": 2, "train.warmup_steps": 100}
    mmcap.train(CONFIG, data, tmp_path, GERMAN | keys, callbacks=[seen])
    assert [x["step"] for x in seen.steps] == steps
    assert [x["learning_rate"] for x in seen.steps] == pytest.approx([n * 2e-4 for n in steps])
    if len(steps) == 2:
        assert [x["loss"] for x in seen.steps] == [x["train_loss"] for x in metrics_of(tmp_path)]


def test_the_gradient_norm_is_the_length_of_a_step_of_sgd_at_rate_one():
    model, params, batch = random_model(CONFIG)
    config, before = TrainConfig(optimizer="sgd"), jax.tree.map(np.array, params)
    state = placed(params, make_optimizer(config).init(params), 0)
    state = state._replace(gradient_norm=np.float32(0))
    state = make_step(model, config)(state, Settings(np.uint32(0), np.float32(1)), batch)
    change = np.concatenate(jax.tree.leaves(jax.tree.map(np.subtract, state.params, before)), None)
    assert float(state.gradient_norm) == pytest.approx(np.linalg.norm(change), rel=1e-4)


def events_of(run):
    """Each tag's values by step. A record is a length, a checksum, an event and a checksum."""
    from tensorboardX.proto.event_pb2 import Event

    found = {}
    for file in sorted((run / "tensorboard").iterdir()):
        rest = file.read_bytes()
        while rest:
            end = 12 + int.from_bytes(rest[:8], "little")
            event, rest = Event.FromString(rest[12:end]), rest[end + 4 :]
            for value in event.summary.value:
                text = b"".join(value.tensor.string_val).decode()
                found.setdefault(value.tag, {})[event.step] = text or value.simple_value
    return found


def test_tensorboard_gets_steps_epochs_and_captions_across_a_resume(data, tmp_path):
    keys = GERMAN | {"train.tensorboard": True, "train.log_every": 12}
    for epochs in (1, 2):
        mmcap.train(CONFIG, data, tmp_path, keys | {"train.max_epochs": epochs})
    events, history = events_of(tmp_path), metrics_of(tmp_path)
    for name in ("loss", "learning_rate", "gradient_norm", "tokens_per_second"):
        assert sorted(events[f"step/{name}"]) == [12, 24, 36, 48]
        assert min(events[f"step/{name}"].values()) > 0
    assert events["val_cider"] == pytest.approx({x["epoch"]: x["val_cider"] for x in history})
    first = mmcap.generate(tmp_path, "val", checkpoint=2)[0]
    expected = f"    {first['image_id']}\n    model: {first['caption']}\n    reference: Ein "
    assert events["captions/text_summary"][2].startswith(expected)


def test_the_example_logs_as_a_tracker_needs_it(data, tmp_path, monkeypatch, capsys):
    keys = as_arguments(GERMAN | {"train.max_epochs": 2, "train.log_every": 10})
    monkeypatch.setattr(sys, "argv", ["callbacks.py", CONFIG, str(data), str(tmp_path), *keys])
    runpy.run_path(str(ROOT / "examples/callbacks.py"))
    *logs, summary = map(json.loads, capsys.readouterr().out.splitlines())
    assert [log["step"] for log in logs] == [10, 20, 24, 24, 30, 40, 48, 48]  # they never go back
    assert summary == {"best_epoch": 2, "best_cider": logs[-1]["val/cider"]}


def test_an_epoch_is_best_only_if_it_beats_the_starting_weights():
    start, history = {"epoch": 0, "val_bleu4": 5, "val_perplexity": 9, "best": True}, []
    for epoch, bleu in enumerate([3, 4, 6], 1):
        line = {"epoch": epoch, "val_bleu4": bleu, "val_perplexity": 10}
        line |= {} if history else {"start": start}
        history.append(line | {"best": schedule.improves("bleu4", line, history)})
    assert [line["best"] for line in history] == [False, False, True]
    finished = [schedule.is_finished(TrainConfig(patience=2), history[:n]) for n in (1, 2, 3)]
    assert finished == [False, True, False]


class Failing(Recording):
    def on_step(self, run, metrics):
        if metrics["step"] == 3:
            raise ConnectionError


def test_the_starting_weights_are_kept_if_no_epoch_beats_them(trained, data, tmp_path, capsys):
    parent, run, failing = trained(CONFIG), tmp_path / "run", Failing()
    harmful = GERMAN | {"train.learning_rate": 0.5, "train.max_epochs": 4}
    every_step = {"train.checkpoint_minutes": 1e-9}
    with pytest.raises(ConnectionError):
        mmcap.train(CONFIG, data, run, harmful | every_step, init=parent, callbacks=[failing])
    ((start, captions),) = failing.validations
    scores = mmcap.evaluate(parent, "val")
    assert (start["epoch"], start["val_bleu4"], len(captions)) == (0, scores["bleu4"], SIZES["val"])
    assert Run(run).checkpoints.resume().step == 2

    assert mmcap.train(CONFIG, data, run, harmful) == start
    assert "beat the weights that it started from" in capsys.readouterr().err
    assert [(x["epoch"], x["best"]) for x in metrics_of(run)] == [(n, False) for n in (1, 2, 3, 4)]
    assert mmcap.pack(run, tmp_path / "packed")["epochs"] == [0]
    for folder in (run, tmp_path / "packed"):
        assert mmcap.generate(folder, "test", data=data) == mmcap.generate(parent, "test")
    jax.tree.map(assert_array_equal, mmcap.load(run).params, mmcap.load(parent).params)
    assert mmcap.load(run, checkpoint=0).weights_from == [0]
    mmcap.report([run], Path(tmp_path, "report.html"))
