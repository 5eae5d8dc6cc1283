"""The public parts in a user's own script: under JAX's transformations, and beside the commands."""

import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SIZES, TINY, random_model, raw
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError, decoding, metrics, models
from mmcap.data import Dataset
from mmcap.decoding import DecodeOptions

MODELS = [
    ("elliott/mlm",),
    ("mat/mat",),
    ("translator/multimodal", "model.layers=1"),
    ("transformer/tiny", "model.layers=1"),
]
OPTIONS = DecodeOptions(beam=2, max_length=4)


def work(model, params, batch):
    """The logits, the search's tokens, and the gradient of the fused loss."""

    def loss(params):
        losses = model.apply({"params": params}, batch, method="token_losses")
        return (losses * batch["weights"]).sum()

    tokens = decoding.decode(model, params, batch, OPTIONS).tokens
    return model.apply({"params": params}, batch), tokens, jax.grad(loss)(params)


def in_halves(transform, model, params, batch):
    halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), batch)
    logits, tokens, grads = jax.device_get(transform(partial(work, model))(params, halves))
    return np.concatenate(logits), np.concatenate(tokens), jax.tree.map(sum, grads)


def sharded(axis_type, model, params, batch):
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,))
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("rows")))
    found = jax.jit(partial(work, model))(params, batch)
    if axis_type == jax.sharding.AxisType.Explicit:  # otherwise the compiler chooses
        assert found[0].addressable_shards[0].data.shape[0] == 2
    return found


@pytest.mark.parametrize("config", MODELS, ids=lambda config: config[0])
def test_vmap_pmap_and_named_shardings_give_what_jit_gives(config):
    setup = random_model(*config)
    expected = jax.jit(work, static_argnums=0)(*setup)
    assert expected[0].shape == (4, 5, setup[0].vocabulary_size)
    for run in (
        partial(in_halves, lambda f: jax.jit(jax.vmap(f, (None, 0)))),
        partial(in_halves, lambda f: jax.pmap(f, in_axes=(None, 0))),
        partial(sharded, jax.sharding.AxisType.Auto),
        partial(sharded, jax.sharding.AxisType.Explicit),
    ):
        jax.tree.map(partial(assert_allclose, rtol=1e-4, atol=2e-5), run(*setup), expected)


def test_a_model_initialises_and_drops_out_on_an_explicitly_sharded_batch():
    model, _, batch = random_model("mat/mat")
    expected = jax.jit(model.init)(jax.random.key(0), batch)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        batch = jax.device_put(batch, jax.P("rows"))
        variables = jax.jit(model.init)(jax.random.key(0), batch)
        run = jax.jit(model.apply, static_argnames="train")
        dropped = run(variables, batch, train=True, rngs={"dropout": jax.random.key(1)})
        assert np.abs(dropped - run(variables, batch)).max() > 0
    jax.tree.map(partial(assert_allclose, rtol=1e-6), variables, expected)


def test_seeds_train_side_by_side_under_vmap():
    model, _, batch = random_model("elliott/mlm")
    keys = jax.random.split(jax.random.key(0))
    run = jax.jit(lambda key: work(model, model.init(key, batch)["params"], batch)[0])
    assert_allclose(jax.vmap(run)(keys), [run(key) for key in keys], atol=1e-5)


def test_a_token_outside_the_vocabulary_gives_nan_and_not_another_word():
    model, params, batch = random_model("elliott/mlm")
    batch["tokens"][0, 0] = model.vocabulary_size
    logits = jax.jit(model.apply)({"params": params}, batch)
    assert np.isnan(logits[0]).all()
    assert np.isfinite(logits[1:]).all()


def test_features_are_scaled_to_the_length_that_the_config_asks_for(data, scenes, tmp_path):
    keys = TINY | {"data.target": "de", "data.feature_length": 3, "train.max_epochs": 1}
    mmcap.train("elliott/mlm_fast", data, tmp_path / "run", keys)
    features = np.load(scenes / "features.npy")[: SIZES["train"]]
    seen = mmcap.load(tmp_path / "run").inputs(features)["image"][: len(features)]
    assert np.sqrt((seen**2).sum(axis=1).mean()) == pytest.approx(3, rel=1e-4)
    with pytest.raises(MmcapError, match="normalize is false"):
        mmcap.train("elliott/mlm_fast", data, tmp_path / "raw", keys | {"data.normalize": False})


def test_an_epoch_has_every_caption_once_with_its_own_image(data, scenes):
    dataset = Dataset(data, lang="de", source="en")
    vocabulary, references = dataset.vocabulary(), dataset.references("train")
    english, features = Dataset(data).references("train"), np.load(scenes / "features.npy")[:600]
    features -= features.mean(axis=0)
    assert dataset.scale == pytest.approx(np.sqrt((features**2).sum(axis=1).mean()) / 8)
    seen = []
    for batch in dataset.batches("train", vocabulary, 64, seed=1, epoch=2):
        assert {len(x) for x in batch.values()} == {64}
        assert not batch["weights"][batch["index"] < 0].any()
        for row in np.flatnonzero(batch["index"] >= 0):
            seen.append(image := batch["index"][row])
            for key, texts in (("targets", references), ("source", english)):
                assert vocabulary.decode(batch[key][row]) + "." == texts[image][0].lower()
            assert_allclose(batch["image"][row] * dataset.scale, features[image], atol=1e-5)
    assert sorted(seen) == list(range(SIZES["train"]))

    def order(**how):
        return [x["index"].tolist() for x in dataset.batches("train", vocabulary, **how)]

    assert order(seed=1) == order(seed=1) != order(seed=2) != order(seed=2, epoch=1)


@pytest.mark.parametrize(
    ("pad", "last"), [(False, [16, 17, 18, 19]), (True, [16, 17, 18, 19] + [-1] * 4)]
)
def test_inputs_come_in_the_splits_order(data, pad, last):
    batches = [x["index"].tolist() for x in Dataset(data).inputs("val", batch_size=8, pad=pad)]
    assert batches == [[*range(8)], [*range(8, 16)], last]


@pytest.mark.parametrize("config", ["mat/mat_adam", "elliott/mlm_to_lm"])
def test_a_loaded_runs_parts_write_and_score_what_the_commands_do(trained, config):
    run, loaded = trained(config), mmcap.load(trained(config))
    dataset, search = loaded.dataset(), jax.jit(decoding.decode, static_argnums=0)
    (inputs,) = dataset.inputs("test")
    tokens = search(loaded.module, loaded.params, inputs, loaded.options).tokens[:, 0]
    captions, results = list(map(loaded.vocabulary.decode, tokens)), mmcap.generate(run, "test")
    assert captions == [result["caption"] for result in results]
    expected, references = mmcap.evaluate(run, "test"), dataset.references("test")
    by_id = dict(zip(references.ids, references, strict=True))
    for score in (metrics.score, mmcap.score):
        for found in (
            score(captions, references),
            score(results[::-1], references),
            score({x["image_id"]: x["caption"] for x in results}, by_id, lang="de"),
            score(iter(captions), list(references), lang="de"),
        ):
            assert found["cider"] == pytest.approx(expected["cider"])
            assert "lang:de" in found["signature"]
    for given in (results, captions):
        found = mmcap.score(given, dataset.store.path, lang="de", split="test")
        assert found["cider"] == expected["cider"]


def test_a_text_only_run_loads_and_makes_its_own_inputs():
    loaded, sentences = mmcap.load("translator-en-de"), ["Two dogs play in the snow."]
    search = jax.jit(decoding.decode, static_argnums=0)
    found = search(loaded.module, loaded.params, loaded.inputs(source=sentences), loaded.options)
    assert loaded.vocabulary.decode(found.tokens[0, 0]) == "Zwei Hunde spielen im Schnee."
    with pytest.raises(MmcapError, match="reads no image"):
        loaded.caption(np.ones(3))


def test_caption_decodes_no_more_images_at_once_than_its_batch_size(data, scenes, tmp_path):
    sizes = []

    @dataclass(frozen=True)
    class Config(models.ElliottConfig):
        kind: str = "counting"

    @models.register(Config)
    class Counting(models.Elliott):
        def encode(self, inputs, train):
            sizes.append(len(inputs["image"]))  # one device's rows, whenever a shape is compiled
            return super().encode(inputs, train)

    keys = TINY | {"model.kind": "counting", "train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, tmp_path, keys)
    model, features = mmcap.load(tmp_path), np.load(scenes / "features.npy")[:7]
    scaling = model.dataset().scalings["image"]
    assert_allclose(raw(model.inputs(features)["image"], scaling), features, atol=1e-5)
    expected = model.caption(features)
    sizes.clear()
    assert model.caption(features, batch_size=2) == expected
    assert max(sizes) * jax.device_count() == 2


def test_a_sample_depends_on_the_images_index_and_not_on_its_row():
    model, params, _ = random_model("elliott/mlm")
    search = jax.jit(partial(decoding.decode, model, params, options=DecodeOptions(seed=1)))
    same = {"image": np.ones((4, 5)), "index": np.arange(4)}
    tokens = search(same).tokens
    assert len(np.unique(tokens, axis=0)) > 1
    assert_array_equal(search(same | {"index": np.arange(4)[::-1]}).tokens, tokens[::-1])


def test_a_model_with_a_cache_and_positions_decodes_as_it_is_teacher_forced():
    class Averaging(models.Captioner):
        """Its state is the mean of the embeddings so far, each scaled by its position."""

        reads = frozenset({"image"})

        def setup(self):
            super().setup()
            self.embedding = self.param("embedding", jax.random.normal, (9, self.hidden))

        def encode(self, inputs, train):
            return inputs["image"], None

        def teacher_force(self, memory, state, tokens, train):
            counts = 1.0 + jnp.arange(tokens.shape[1])[None, :, None]
            return memory[:, None] + (self.embed(tokens) * counts).cumsum(1) / counts, None

        def start_search(self, memory, state, max_length):
            return memory, jnp.zeros((len(memory), max_length, self.hidden))

        def step(self, memory, state, tokens, position):
            count = 1.0 + position[:, None, None]
            cache = state.at[jnp.arange(len(tokens)), :, position].set(self.embed(tokens) * count)
            return memory[:, None] + cache.sum(2) / count, cache

    model, (_, _, batch) = Averaging(9, hidden=5), random_model("elliott/mlm")
    variables = model.init(jax.random.key(0), batch)
    options = DecodeOptions(beam=3, max_length=5)
    found = jax.jit(partial(decoding.decode, model, slots=2))(variables["params"], batch, options)
    targets = np.array(found.tokens[:, 0])
    forced = batch | {"targets": targets, "tokens": np.insert(targets[:, :-1], 0, 1, axis=1)}
    losses = model.apply(variables, forced, method="token_losses")
    assert_allclose(found.scores[:, 0], -(losses * (targets > 0)).sum(axis=1), rtol=1e-4)


def test_a_registered_metric_picks_the_best_epoch_in_its_own_direction(data, tmp_path, monkeypatch):
    values = iter([9, 0.3, 0.1, 0.2])  # the first is the check before training
    monkeypatch.setitem(metrics.registry.METRICS, "errors", None)
    del metrics.registry.METRICS["errors"]

    def statistics(captions, references):
        return metrics.per_image([next(values)] * len(captions))

    parts = {"name": "errors", "statistics": statistics, "reduce": metrics.mean}
    for lacking in (parts, {"name": "errors", "statistics": statistics, "higher_is_better": True}):
        with pytest.raises(TypeError, match="missing 1 required"):
            metrics.Metric(**lacking)
    metrics.register(metrics.Metric(**parts, higher_is_better=False))
    overrides = TINY | {"data.target": "de", "train.select": "errors", "train.max_epochs": 3}
    assert mmcap.train("elliott/mlm", data, tmp_path, overrides)["epoch"] == 2


UNTOUCHED = """
import logging, sys, warnings
import jax, numpy, PIL.Image

def settings():
    loggers = [logging.getLogger(name) for name in ("", "absl", "jax", "huggingface_hub")]
    return {
        "logging": [(one.level, list(one.handlers), one.disabled) for one in loggers],
        "jax": dict(jax.config.values),
        "warnings": list(warnings.filters),
        "hooks": (sys.excepthook, sys.unraisablehook, PIL.Image.MAX_IMAGE_PIXELS),
    }

before, opened = settings(), []
sys.addaudithook(lambda event, what: event == "ctypes.dlsym" and opened.append(what[1]))
import mmcap
from mmcap import data, decoding, metrics, models
model = mmcap.load(sys.argv[1])
metrics.score(model.caption(numpy.ones((2, 32))), ["a", "b"])
mmcap.evaluate(sys.argv[1], "val")
after = settings()
assert after == before, {name: (before[name], x) for name, x in after.items() if x != before[name]}
assert "mallopt" not in opened
mmcap.configure()
assert settings()["jax"] != before["jax"]
"""


def test_importing_loading_and_decoding_leave_the_process_as_it_was(trained):
    done = subprocess.run(
        [sys.executable, "-c", UNTOUCHED, trained("elliott/mlm")], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
