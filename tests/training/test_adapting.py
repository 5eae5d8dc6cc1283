"""Frozen weights, starting from another kind of model, a module's own losses, and leaks."""

import json
import shutil
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from formats import write_csv
from helpers import TINY, as_arguments, invoke, last_state, metrics_of
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError, models
from mmcap.data.store import Store
from mmcap.runs.run import Run

GERMAN = TINY | {"data.target": "de"}
BRIEF = GERMAN | {"train.max_epochs": 1}


def test_frozen_weights_stay_as_they_are_and_have_no_optimiser_state(trained, data, tmp_path):
    parent, keys = trained("elliott/mlm"), {"train.average": 0.9, "train.weight_decay": 0.1}
    arguments = ["train", "elliott/mlm", "--data", data, "--out", tmp_path, "--init", parent]
    for epochs in (1, 2):  # the second call resumes
        own = BRIEF | keys | {"train.max_epochs": epochs, "train.freeze": "embedding,Layers_*"}
        invoke(*arguments, *as_arguments(own))
    before, after = (flatten_dict(x) for x in (mmcap.load(parent).params, last_state(tmp_path)))
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert {name[0] for name in before.keys() - changed} == {"embedding", "layers_0"}
    stored = sum(leaf.size for leaf in Run(tmp_path).checkpoints.resume().optimizer_leaves)
    moments, averaged = 2 * sum(after[x].size for x in changed), sum(x.size for x in after.values())
    assert stored == 1 + moments + averaged  # with Adam's count of steps


@pytest.mark.parametrize(
    ("pattern", "message"), [("embeding", "Did you mean embedding"), ("'*'", "every parameter")]
)
def test_a_pattern_that_freezes_nothing_or_all_is_refused(data, tmp_path, pattern, message):
    keys = [*as_arguments(BRIEF), f"train.freeze={pattern}"]
    with pytest.raises(MmcapError, match=message):
        mmcap.train("elliott/mlm", data, tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()


def test_another_kind_of_model_gives_the_weights_that_match(trained, data, tmp_path, capsys):
    parent = mmcap.load(trained("elliott/mlm"))
    capsys.readouterr()
    mmcap.train("mat/mat_adam", data, tmp_path, BRIEF, init=parent)
    start = flatten_dict(Run(tmp_path).checkpoints.params(0), sep="/")
    taken = {"embedding", "output_kernel", "output_bias"}
    for name in taken:
        assert_array_equal(start[name], parent.params[name])
    listed = " ".join(capsys.readouterr().err.split()).partition("start afresh:")[2]
    assert {name for name in start if name in listed} == start.keys() - taken


def test_fine_tuning_on_one_language_keeps_the_others_and_translating(scenes, data, tmp_path):
    keys = TINY | {"data.subwords": 330, "model.layers": 1, "train.warmup_steps": 5}
    keys |= {"decode.max_length": 20, "decode.no_repeat": 3, "train.max_epochs": 6}
    mmcap.train("translator/captioner", data, tmp_path / "parent", keys)
    rows = [
        (image, split.name, texts["en"][0])
        for split in Store(data).all_splits()
        for image, texts in zip(split.ids, split.texts, strict=True)
    ]
    write_csv(tmp_path / "english.csv", [("image", "split", "caption"), *rows])
    features = {"features": scenes, "objects": scenes / "objects.npz"}
    mmcap.prepare("table", tmp_path / "english.csv", tmp_path / "english", **features)
    arguments = ["train", "translator/images", "--data", tmp_path / "english"]
    arguments += ["--out", tmp_path / "run", *as_arguments(TINY | {"model.layers": 1})]
    arguments += ["decode.max_length=20", "train.warmup_steps=5", "train.decay=none"]
    invoke(*arguments, "--init", tmp_path / "parent", "train.max_epochs=2")
    shutil.move(tmp_path / "parent", tmp_path / "moved")
    invoke(*arguments, "train.max_epochs=3")  # resuming needs the parent no more
    parent, tuned = mmcap.load(tmp_path / "moved"), mmcap.load(tmp_path / "run", checkpoint="last")
    assert (tuned.languages, tuned.options.no_repeat) == (("en", "de"), 3)
    for without in ("image", "source"):
        given = {"data": data, "lang": "de", "without": without, "metrics": "bleu4"}
        before, after = (model.evaluate("val", **given)["bleu4"] for model in (parent, tuned))
        assert after > 0.7 * before > 20


@dataclass(frozen=True)
class PulledConfig(models.ElliottConfig):
    kind: str = "pulled"
    backwards: bool = False
    counts_rows: bool = False


@models.register(PulledConfig)
class Pulled(models.Elliott):
    """Its own loss pulls a parameter, which nothing else reads, from 0 to 1."""

    backwards: bool = False
    counts_rows: bool = False

    def step(self, memory, state, tokens, position):
        if self.counts_rows:
            tokens = tokens[: len(tokens)]
        return super().step(memory, state, tokens, position)

    def setup(self):
        super().setup()
        self.free = self.param("free", lambda key: jnp.zeros(()))

    def teacher_force(self, memory, state, tokens, train):
        self.sow("losses", "pull", 100 + (self.free - 1) ** 2)
        hidden, attention = super().teacher_force(memory, state, tokens, train)
        return -hidden if self.backwards else hidden, attention


def test_a_sown_loss_is_trained_and_logged_but_is_not_in_the_perplexity(trained, data, tmp_path):
    mmcap.train("elliott/mlm", data, tmp_path, GERMAN | {"model.kind": "pulled"})
    assert last_state(tmp_path)["free"] == pytest.approx(1, abs=0.05)
    ours, plain = metrics_of(tmp_path), metrics_of(trained("elliott/mlm"))
    assert 100.2 < ours[0]["train_pull_loss"] < 101
    assert ours[-1]["train_pull_loss"] == pytest.approx(100, abs=0.01)
    for key in ("train_loss", "val_perplexity"):
        assert ours[-1][key] == pytest.approx(plain[-1][key], rel=0.2)


def test_a_plugin_is_checked_before_it_trains(data, tmp_path):
    keys = BRIEF | {"model.kind": "pulled", "model.backwards": True}
    with pytest.raises(MmcapError, match="teacher_force"):
        mmcap.train("elliott/mlm", data, tmp_path, keys)
    assert not Run(tmp_path).checkpoints.steps()


def test_a_plugin_that_needs_its_batch_size_is_told_why_it_cannot_be_exported(data, tmp_path):
    keys = BRIEF | {"model.kind": "pulled", "model.counts_rows": True}
    mmcap.train("elliott/mlm", data, tmp_path / "run", keys)
    with pytest.raises(MmcapError, match=r"write x\.shape\[0\] and not len"):
        mmcap.export(tmp_path / "run", tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def prepared(folder, names, splits, vectors, caption="A dog runs."):
    folder.mkdir()
    rows = [(name, split, caption) for name, split in zip(names, splits, strict=True)]
    write_csv(folder / "c.csv", [("image", "split", "caption"), *rows])
    np.save(folder / "f.npy", vectors)
    mmcap.prepare("table", folder / "c.csv", folder / "data", features=folder / "f.npy")
    return folder / "data"


SPLITS = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
VECTORS = np.random.default_rng(0).normal(size=(2, 10, 32)).astype(np.float32)
SMALL = TINY | {"train.max_epochs": 1, "model.hidden": 8}


def test_training_on_a_held_out_image_is_refused_unless_it_is_allowed(tmp_path):
    names = [f"{number}.jpg" for number in range(10)]
    first = prepared(tmp_path / "first", names, SPLITS, VECTORS[0])
    renamed = prepared(tmp_path / "renamed", [f"x{x}" for x in names], SPLITS[::-1], VECTORS[0])
    rounded = prepared(tmp_path / "rounded", names, SPLITS[::-1], VECTORS[0].astype(np.float16))
    doubled = prepared(tmp_path / "doubled", names, SPLITS, VECTORS[0][[*range(9), 0]])
    for sets in ([first, renamed], [first, rounded], [doubled]):
        with pytest.raises(MmcapError, match=r"are training images.*data\.allow_leaks"):
            mmcap.train("elliott/mlm", sets, tmp_path / "run", SMALL)
        assert not (tmp_path / "run").exists()
    mmcap.train("elliott/mlm", [first, rounded], tmp_path / "run", SMALL | {"data.allow_leaks": 1})
    scores = json.loads(invoke("evaluate", tmp_path / "run", "--split", "test", "--json"))
    assert "|leaks:allowed|trained_on:2" in scores["signature"]
    others = prepared(tmp_path / "others", names, SPLITS[::-1], VECTORS[1])  # only the names recur
    mmcap.train("elliott/mlm", [first, others], tmp_path / "fair", SMALL)
    assert "leaks" not in mmcap.evaluate(tmp_path / "fair", "test")["signature"]


def test_the_length_limit_follows_the_training_captions_unless_it_is_set(tmp_path):
    caption = " ".join(f"w{number}" for number in range(45))
    data = prepared(tmp_path / "long", list("abcdefghij"), SPLITS, VECTORS[0], caption)
    keys = {"train.batch_size": 2, "train.learning_rate": 0.05, "model.hidden": 32}
    for epochs in (20, 21):  # the second call resumes
        own = keys | {"train.max_epochs": epochs, "model.dropout": 0}
        mmcap.train("elliott/mlm", data, tmp_path / "run", own)
    assert mmcap.load(tmp_path / "run").options.max_length == 46
    assert mmcap.generate(tmp_path / "run", "test")[0]["caption"] == caption
    mmcap.train("elliott/mlm", data, tmp_path / "set", SMALL)
    assert mmcap.load(tmp_path / "set").options.max_length == 12
