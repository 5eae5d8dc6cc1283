from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import torch
from helpers import losses_of, random_model
from numpy.testing import assert_allclose

from mmcap.decoding import precompute
from mmcap.kernels.loss import plain_token_losses, token_losses
from mmcap.kernels.lstm import lstm_scan
from mmcap.models.base import initial_params
from mmcap.models.layers import dropout, lstm_step

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def stepwise(model, params, batch):
    """Logits by the path that search takes."""
    apply = partial(model.apply, precompute(model, params)._asdict())
    memory, state = apply(*apply(batch, False, method="encode"), 5, method="start_search")
    state, logits = jax.tree.map(lambda x: x[:, None], state), []
    for position, token in enumerate(batch["tokens"].T):
        hidden, state = apply(memory, state, token[:, None], jnp.full(4, position), method="step")
        logits.append(apply(hidden, method="search_logits")[..., : model.vocabulary_size])
    return jnp.hstack(logits)


@partial(jax.jit, static_argnums=0)
def forward(model, params, batch):
    """Logits by each way to them, and the attention."""
    outputs = model.apply({"params": params}, batch, method="outputs")
    ways = model.apply({"params": params}, batch), outputs.logits, stepwise(model, params, batch)
    return ways, outputs.attention


def plain_lstm_scan(x, input_kernel, bias, kernel, h, c):
    def step(state, inputs):
        state = lstm_step(inputs @ input_kernel + bias[None], kernel, *state)
        return state, state

    return jax.lax.scan(step, (h, c), x)[1]


def weighted_loss(model, smoothing=0.0):
    def loss(params, batch):
        losses = model.apply({"params": params}, batch, False, smoothing, method="token_losses")
        return jnp.sum(losses * batch["weights"])

    return jax.jit(jax.value_and_grad(loss))


@pytest.mark.parametrize(
    ("arguments", "image_width"),
    [
        ("elliott/lm", 5),
        ("elliott/mlm", 5),
        ("elliott/mlm_to_lm", 5),
        ("elliott/lm_to_mlm model.layers=2", 5),
        ("elliott/mlm_to_mlm model.cell=gru model.layers=2 model.image=every", 5),
        ("mat/mat", 5),
        ("mat/mat", 7),
        ("mat/no_attention", 5),
        ("mat/image_only", 5),
        ("elliott/mlm model.tied=true train.label_smoothing=0.2", 5),
        ("mat/mat model.tied=true", 5),
        ("translator/multimodal train.label_smoothing=0.1", 7),
        ("translator/text model.layers=1 model.heads=2 model.tied=false", 5),
        ("translator/multimodal model.layers=1 model.words=false model.image=false", 5),
        ("translator/multimodal model.layers=1 model.objects=false", 5),
        ("transformer/tiny model.layers=2 model.feed_forward=12", 5),
        ("transformer/tiny model.layers=1 model.objects=true model.image=true", 7),
        ("transformer/tiny model.layers=1 model.words=false model.image=true", 5),
    ],
)
def test_logits_loss_and_gradients_equal_pytorch(arguments, image_width):
    model, params, batch = random_model(*arguments.split(), image_width=image_width)
    theirs = jax.tree.map(lambda x: torch.tensor(np.array(x, float), requires_grad=True), params)
    smoothing = float(arguments.partition("label_smoothing=")[2] or 0)
    rows, expected = oracles.run(model, theirs, batch, smoothing)
    expected.backward()

    loss, grads = weighted_loss(model, smoothing)(params, batch)
    assert_allclose(loss, expected.item(), rtol=1e-5)
    jax.tree.map(lambda ours, oracle: assert_allclose(ours, oracle.grad, **CLOSE), grads, theirs)
    ways, attention = forward(model, params, batch)
    for row, (own_logits, own_attention) in enumerate(rows):
        for logits in ways:
            assert_allclose(logits[row], own_logits.detach(), **CLOSE)
        if own_attention:
            real = attention[row].any(axis=0)  # padding has no weight at all
            assert_allclose(attention[row][:, real], torch.stack(own_attention).detach(), **CLOSE)


@pytest.mark.parametrize("name", ["mat/mat", "translator/multimodal"])
def test_padding_the_objects_and_the_source_changes_nothing(name):
    model, params, batch = random_model(name)
    results = []
    for width in (5, 15):
        objects = np.pad(batch["objects"], ((0, 0), (0, width - 3), (0, 0)), constant_values=9.0)
        source = np.pad(batch["source"], ((0, 0), (0, width - 4)))
        results.append(weighted_loss(model)(params, batch | {"objects": objects, "source": source}))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    jax.tree.map(lambda a, b: assert_allclose(a, b, **CLOSE), *results)


def test_an_input_that_training_hides_equals_one_that_is_absent():
    model, params, batch = random_model("translator/multimodal", "model.layers=1")
    losses = partial(losses_of, model, params)
    for hidden, absent in (
        ({"image_mask": np.zeros(4, bool)}, {"image", "objects", "object_count"}),
        ({"source": 0 * batch["source"]}, {"source"}),
    ):
        without = losses({name: x for name, x in batch.items() if name not in absent})
        assert_allclose(losses(batch | hidden), without, **CLOSE)
        assert np.abs(losses(batch) - without).max() > 0.01


def test_objects_and_image_of_one_width_share_their_linear_map():
    assert "project_image" not in random_model("mat/mat")[1]
    assert "project_image" in random_model("mat/mat", image_width=7)[1]
    assert "encoder" not in random_model("mat/image_only")[1]


@pytest.mark.parametrize(
    ("tuned", "plain", "shapes", "extra"),
    [
        (lstm_scan, plain_lstm_scan, [(5, 3, 4), (4, 16), (16,), (4, 16), (3, 4), (3, 4)], ()),
        (
            token_losses,
            plain_token_losses,
            [(6, 4), (5, 4), (5,)],
            (jnp.array([0, 4, 4, 2, 0, 4]),),
        ),
    ],
)
@pytest.mark.parametrize("scale", [1, 6])
def test_a_tuned_kernel_equals_its_plain_definition(tuned, plain, shapes, extra, scale):
    def results(kernel):
        random = np.random.default_rng(0)
        inputs = [jnp.asarray(random.normal(size=shape), jnp.float32) for shape in shapes]
        inputs[0] *= scale
        output, pull = jax.vjp(lambda *x: kernel(*x, *extra), *inputs)
        return output, pull(
            jax.tree.map(lambda x: jnp.float32(random.normal(size=x.shape)), output)
        )

    jax.tree.map(lambda a, b: assert_allclose(a, b, **CLOSE), results(tuned), results(plain))


@pytest.mark.parametrize("spread", [45, 100, 1000])
def test_the_fused_loss_is_right_however_far_the_biases_lie_apart(spread):
    """The word with the largest bias has the smallest product, so all logits are near 0."""
    bias, targets = jnp.array([spread, 0, 1, 2.0]), jnp.array([0, 3])
    hidden, kernel = jnp.ones((2, 1)), jnp.array([[-spread], [0], [0], [0.0]])

    def results(losses):
        return jax.value_and_grad(lambda *x: losses(*x, targets).sum(), (1, 2))(
            hidden, kernel, bias
        )

    jax.tree.map(
        partial(assert_allclose, **CLOSE), results(token_losses), results(plain_token_losses)
    )


@pytest.mark.parametrize("rate", [0.1, 0.25, 0.5])
def test_dropout_keeps_the_mean(rate):
    dropped = dropout(jax.random.key(0), jnp.ones((301, 333)), rate)
    assert float((dropped == 0).mean()) == pytest.approx(rate, abs=0.005)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)


def test_dropout_follows_the_train_flag_and_not_the_presence_of_a_key():
    model, params, batch = random_model("elliott/mlm")
    run = jax.jit(model.apply, static_argnames="train")
    plain, rngs = run({"params": params}, batch), {"dropout": jax.random.key(0)}
    assert (run({"params": params}, batch, rngs=rngs) == plain).all()
    assert np.abs(run({"params": params}, batch, train=True, rngs=rngs) - plain).max() > 0.1


def test_the_forget_gate_starts_open():
    model, _, _ = random_model("elliott/lm")
    bias = initial_params(model, {}, jax.random.key(0))["layers_0"]["bias"]
    assert bias.tolist() == [0] * 6 + [1] * 6 + [0] * 12
