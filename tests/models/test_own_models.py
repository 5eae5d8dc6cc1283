"""What a user's own module can do, and what `check` finds in a faulty one."""

import runpy
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from helpers import ROOT, random_model
from numpy.testing import assert_allclose, assert_array_equal

from mmcap import MmcapError, decoding, models
from mmcap.data import Vocabulary
from mmcap.decoding import DecodeOptions, SpecialTokens
from mmcap.kernels.matmul import matmul_precision
from mmcap.models.registry import config_of, is_plugin, named_axes

# Under the name that --plugin gives the file, so that other tests can register it again.
EXAMPLE = runpy.run_path(str(ROOT / "examples/object_gru.py"), run_name="mmcap_plugin_object_gru")
ObjectGru = EXAMPLE["ObjectGru"]
BUILT_IN = [
    ("elliott/mlm",),
    ("mat/mat",),
    ("translator/multimodal", "model.layers=1"),
    ("transformer/tiny", "model.layers=1", "model.objects=true"),
]
built_in = pytest.mark.parametrize("config", BUILT_IN, ids=lambda config: config[0])
WIDTHS = {"image": 5, "objects": 5}


@pytest.fixture(scope="module")
def batch():
    """Its captions have 5, 2, 0 and 4 tokens, and its images 3, 0, 1 and 2 objects."""
    batch = random_model("mat/mat")[2]
    is_object = np.arange(3)[None, :, None] < batch["object_count"][:, None, None]
    boxes = np.random.default_rng(0).random((4, 3, 4), np.float32)
    targets = np.int32([[4, 7, 5, 8, 2], [6, 2, 0, 0, 0], [0] * 5, [8, 5, 4, 2, 0]])
    return batch | {
        "objects": batch["objects"] * is_object,
        "object_boxes": boxes * is_object,
        "targets": targets,
        "tokens": np.insert(targets[:, :-1], 0, 1, axis=1),
    }


def initialised(model, batch):
    return jax.jit(model.init)(jax.random.key(0), batch)["params"]


class Penalty(nn.Module):
    def __call__(self, x):
        self.sow("losses", "size", x)


class Sowing(models.Mat):
    def setup(self):
        super().setup()
        self.penalty = Penalty()

    def encode(self, inputs, train):
        self.sow("losses", "scalar", (self.output_bias + 2).mean())
        self.penalty(1.0 + inputs["object_count"])
        return super().encode(inputs, train)

    def teacher_force(self, memory, state, tokens, train):
        for _ in range(2):
            self.sow("losses", "token", jnp.where(tokens == 0, jnp.nan, 0.5))
        return super().teacher_force(memory, state, tokens, train)


@pytest.mark.parametrize("sharded", [False, True])
def test_sown_losses_count_for_real_rows_and_tokens_and_have_gradients(batch, sharded):
    model = Sowing(9, hidden=6)
    variables = jax.jit(model.init)(jax.random.key(0), batch)
    assert list(variables) == ["params"]
    params, plain = variables["params"], models.Mat(9, hidden=6)
    expected = jax.jit(partial(plain.apply, method="token_losses"))(variables, batch)
    if sharded:
        mesh = jax.make_mesh((2,), ("rows",))
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
        batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("rows")))

    def scalar(params, batch):
        losses = models.training_losses(model, params, batch)
        return losses.auxiliary["scalar"].sum(), losses

    grads, losses = jax.jit(jax.grad(scalar, has_aux=True))(params, batch)
    assert {name: x.tolist() for name, x in losses.auxiliary.items()} == {
        "scalar": [2, 2, 0, 2],
        "penalty/size": [4, 1, 0, 3],
        "token": [5, 2, 0, 4],
    }
    assert_allclose(losses.tokens, expected, rtol=1e-5)
    assert_allclose(grads["output_bias"], 3 / 9, rtol=1e-6)


def test_what_training_cannot_use_is_refused_with_the_way_out(batch):
    class WrongShape(models.Mat):
        def readout(self, d, context):
            self.sow("losses", "size", d**2)
            return super().readout(d, context)

    class Normalised(models.Mat):
        @nn.compact
        def readout(self, d, context):
            return nn.BatchNorm(use_running_average=True)(super().readout(d, context))

    with pytest.raises(MmcapError, match=r"'size' has the shape \(4, 5, 6\)"):
        models.check(WrongShape(9, hidden=6), batch)
    with pytest.raises(MmcapError, match="variables in batch_stats"):
        initialised(Normalised(9, hidden=6), batch)
    with pytest.raises(MmcapError, match=r"overrides `token_losses`.*self\.sow"):
        type("Overriding", (models.Mat,), {"token_losses": lambda *_: 0})


@built_in
def test_the_built_in_models_pass_the_check(config, batch):
    model = random_model(*config)[0]
    assert models.check(model, batch) is None
    assert not is_plugin(model)


def test_a_model_with_flaxs_embedding_can_be_tied_and_names_its_token_axes(batch):
    model = ObjectGru(9, hidden=9, tied=True)
    models.check(model, batch)
    params = initialised(model, batch)
    kernel, _ = model.apply({"params": params}, method="output_layer")
    assert_array_equal(kernel, params["embedding"]["embedding"])
    by_token = {"embedding/embedding": {0: "tokens"}, "output_bias": {0: "tokens"}}
    assert named_axes(model, WIDTHS) == by_token
    translator = models.Translator(9, hidden=8, layers=1)
    assert named_axes(translator, WIDTHS)["languages"] == {0: "languages"}


def test_a_subclass_with_a_scalar_parameter_passes_the_check(batch):
    class Scaled(models.Mat):
        @nn.compact
        def readout(self, d, context):
            return super().readout(d, context * self.param("gate", nn.initializers.zeros, ()))

    assert models.check(Scaled(9, hidden=6), batch) is None


class ObjectsOnly(ObjectGru):
    """The whole image starts the decoder, which attends to the objects alone."""

    def encode(self, inputs, train):
        memory, state = super().encode(inputs, train)
        present = jnp.arange(memory["present"].shape[1])[None] < inputs["object_count"][:, None]
        return memory | {"present": present}, state


def test_a_model_that_reads_the_image_need_not_attend_to_it(batch):
    assert models.check(ObjectsOnly(9, hidden=8), batch) is None


def reordered(parent, order):
    """A model whose attention weights are `order(place, count)` among its real items."""

    class Reordered(parent):
        def teacher_force(self, memory, state, tokens, train):
            hidden, weights = super().teacher_force(memory, state, tokens, train)
            place = jnp.arange(weights.shape[2])[None]
            count = memory["present"].sum(axis=1, keepdims=True)
            places = jnp.where(place < count, order(place, count), place)
            return hidden, jnp.take_along_axis(weights, places[:, None], axis=2)

    return Reordered


def image_first(place, count):
    return (place - 1) % count


def backwards(place, count):
    return count - 1 - place


class ImageLast(ObjectGru):
    def encode(self, inputs, train):
        memory, state = super().encode(inputs, train)
        place = jnp.arange(memory["present"].shape[1])[None]
        present = (place < inputs["object_count"][:, None]) | (place == place.max())
        return memory | {"present": present}, state


class Forgetful(ObjectGru):
    def step(self, memory, state, tokens, position):
        return super().step(memory, state, tokens, position)[0], state


class OneHypothesis(ObjectGru):
    def step(self, memory, state, tokens, position):
        return super().step(memory, jnp.broadcast_to(state[:, :1], state.shape), tokens, position)


class OnePosition(models.Transformer):
    def step(self, memory, state, tokens, position):
        return super().step(memory, state, tokens, jnp.full_like(position, position[0]))


class Unmasked(ObjectGru):
    def encode(self, inputs, train):
        memory, state = super().encode(inputs, train)
        return memory | {"present": jnp.ones_like(memory["present"])}, state


class MeanOfRows(ObjectGru):
    def encode(self, inputs, train):
        self.sow("losses", "mean", inputs["image"].mean())
        return super().encode(inputs, train)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (reordered(ObjectGru, image_first)(9, hidden=8), "wrong order"),
        (reordered(ObjectsOnly, backwards)(9, hidden=8), "wrong order"),
        (reordered(models.Mat, image_first)(9, hidden=8), "wrong order"),
        (
            reordered(models.Translator, backwards)(
                9, hidden=8, layers=1, objects=False, image=False, language_count=2
            ),
            "wrong order",
        ),
        (ImageLast(9, hidden=8), "lie on padding"),
        (Forgetful(9, hidden=8), "`step` disagrees"),
        (OneHypothesis(9, hidden=8), "`step` disagrees"),
        (OnePosition(9, hidden=8, layers=1, words=False, language_count=2), "`step` disagrees"),
        (Unmasked(9, hidden=8), "padding changes its logits"),
        (MeanOfRows(9, hidden=8), "padding changes its mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_check_names_the_fault(batch, model, fault):
    with pytest.raises(MmcapError, match=fault):
        models.check(model, batch)


def test_the_check_names_an_input_that_the_batch_lacks(batch):
    lacking = {name: x for name, x in batch.items() if name != "object_boxes"}
    with pytest.raises(MmcapError, match="needs 'object_boxes'"):
        models.check(ObjectGru(9, hidden=8), lacking)


def test_a_modules_config_is_known_only_if_its_own_class_and_keys_are_registered():
    model = ObjectGru(9, hidden=8, coverage=0.5)
    assert is_plugin(model)
    assert vars(config_of(model)) == vars(model.config_class(hidden=8, coverage=0.5))
    assert config_of(models.Mat(9, attention=False)) == models.MatConfig(attention=False)
    with pytest.raises(MmcapError, match="Sowing is not registered"):
        config_of(Sowing(9))

    @dataclass(frozen=True)
    class Config(models.MatConfig):
        kind: str = "wider"

    @models.register(Config)
    class Wider(models.Mat):
        extra: int = 0

    assert config_of(Wider(9)) == Config()
    with pytest.raises(MmcapError, match="could not store the extra"):
        config_of(Wider(9, extra=1))


@built_in
def test_other_special_ids_give_the_same_losses_and_captions(config, batch):
    model, params, _ = random_model(*config)
    words, special = list("abcde"), SpecialTokens(pad=8, bos=5, eos=0, unk=2)
    old, new = Vocabulary(words, False), Vocabulary(words, False, special=special)
    new_ids = np.int32([new.tokens.index(token) for token in old.tokens])
    by_token = params.keys() & {"embedding", "output_kernel", "output_bias"}
    moved = params | {name: params[name][np.argsort(new_ids)] for name in by_token}
    renamed = batch | {name: new_ids[batch[name]] for name in ("source", "tokens", "targets")}
    options = DecodeOptions(beam=3, max_length=5, require="c", attention=model.attends)

    def results(model, params, batch, vocabulary):
        decode = partial(decoding.decode, model, options=options, vocabulary=vocabulary)
        found = jax.jit(decode)(params, batch)
        losses = jax.jit(partial(model.apply, method="token_losses"))({"params": params}, batch)
        return list(map(vocabulary.decode, found.tokens[:, 0])), (losses, found[1:])

    captions, numbers = results(model.clone(special=special), moved, renamed, new)
    expected_captions, expected_numbers = results(model, params, batch, old)
    assert captions == expected_captions
    jax.tree.map(partial(assert_allclose, rtol=1e-4, atol=2e-5), numbers, expected_numbers)
    with pytest.raises(MmcapError, match=r"special=vocabulary\.special"):
        results(model, params, batch, new)


@built_in
def test_forward_mode_under_the_plain_kernels_agrees_with_the_tuned_gradient(config):
    model, params, batch = random_model(*config)

    @jax.jit
    def loss(params):
        return (models.training_losses(model, params, batch).tokens * batch["weights"]).sum()

    products = jax.tree.map(jnp.vdot, jax.grad(loss)(params), params)
    with models.plain_kernels():
        _, slope = jax.jvp(loss, (params,), (params,))
    assert_allclose(slope, sum(jax.tree.leaves(products)), rtol=1e-4)


def test_the_modules_field_and_the_precision_context_round_the_same_matmuls():
    model, params, batch = random_model("translator/multimodal", "model.layers=1")

    def rounded_matmuls(model):
        gradient = jax.grad(lambda p: models.training_losses(model, p, batch).tokens.sum())
        lines = jax.jit(gradient).lower(params).as_text().splitlines()
        return sum("dot_general" in line and "bf16" in line for line in lines)

    with matmul_precision("bfloat16"):
        by_context = rounded_matmuls(model)
    assert by_context == rounded_matmuls(model.clone(bfloat16=True)) > rounded_matmuls(model) == 0
