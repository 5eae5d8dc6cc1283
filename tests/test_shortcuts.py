"""The work that a search leaves out: the shortlist, unread scores, padding and cache copies."""

import jax
import numpy as np
import pytest
from helpers import losses_of, random_model
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.decoding import DecodeOptions, decode
from mmcap.decoding.decoder import run_decode
from mmcap.decoding.loop import Slots
from mmcap.text.vocabulary import BOS, EOS, PAD

jitted = jax.jit(decode, static_argnums=0, static_argnames="slots")


@pytest.mark.parametrize("keys", [{}, {"beam": 3, "n_best": 3}, {"top_k": 5, "n_best": 2}])
def test_a_shortlist_decodes_as_a_model_that_cannot_write_the_other_words(keys):
    model, params, batch = random_model("mat/mat", words=150)
    short = jitted(model, params, batch, DecodeOptions(shortlist=70, max_length=6, **keys))
    exact = DecodeOptions(max_length=6, **keys)
    assert jitted(model, params, batch, exact).tokens.max() >= 70
    params["output_bias"] = params["output_bias"].at[70:].set(-1e30)
    expected = jitted(model, params, batch, exact)
    assert_array_equal(short.tokens, expected.tokens)
    assert_allclose(short.scores, expected.scores, rtol=1e-5)


def test_a_shortlist_is_in_the_signature_or_is_refused(trained):
    run = trained("elliott/mlm")
    exact, whole = (mmcap.evaluate(run, "val", shortlist=n) for n in (None, 10_000))
    assert "shortlist:10000" in whole["signature"]
    assert "shortlist" not in exact["signature"]
    assert whole["cider"] == exact["cider"] > mmcap.evaluate(run, "val", shortlist=8)["cider"]
    with pytest.raises(MmcapError, match="subwords, which are not ordered by frequency"):
        mmcap.translate(["A dog."], shortlist=100)
    with pytest.raises(MmcapError, match="need the whole vocabulary"):
        DecodeOptions(shortlist=100, require="dog")


def test_skipping_scores_and_padding_changes_no_other_token():
    model, params, batch = random_model("elliott/mlm")
    params["output_bias"] = params["output_bias"].at[EOS].set(-99)
    options, padding = DecodeOptions(max_length=5), np.array([False, True, False, True])
    slots = Slots(3, padding)
    found = jax.jit(lambda: run_decode(model, params, batch, options, slots=slots, scored=False))
    tokens = np.asarray(found().tokens)
    assert_array_equal(tokens[~padding], jitted(model, params, batch, options).tokens[~padding])
    assert (tokens[padding, :, 1:] == PAD).all()


@pytest.mark.parametrize("slots", [None, 3])
def test_a_long_beam_search_reads_each_hypothesis_from_the_right_place_of_the_cache(slots):
    """The captions are long enough for every size of cache that a CPU reads."""
    model, params, batch = random_model("transformer/tiny", "model.layers=2")
    options = DecodeOptions(beam=3, n_best=3, min_length=50, max_length=54)
    found = jitted(model, params, batch, options, slots=slots)
    for targets, scores in zip(found.tokens.swapaxes(0, 1), found.scores.T, strict=True):
        tokens = np.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=BOS)
        losses = losses_of(model, params, batch | {"tokens": tokens, "targets": targets})
        assert_allclose(scores, -(losses * (targets != PAD)).sum(axis=1), rtol=1e-4)


def test_a_users_own_search_may_reorder_the_whole_state():
    model, params, batch = random_model("transformer/tiny", "model.layers=1")

    @jax.jit
    def after(first, order):
        def call(method, *arguments):
            return model.apply({"params": params}, *arguments, method=method)

        memory, state = call("start_search", *call("encode", batch, False), 4)
        state = jax.tree.map(lambda x: jax.numpy.stack([x, x], axis=1), state)
        _, state = call("step", memory, state, first, first[:, 0] * 0)
        state = jax.tree.map(lambda x: x[:, order], state)
        return call("step", memory, state, first * 0 + 7, first[:, 0] * 0 + 1)[0]

    batch = jax.tree.map(jax.numpy.asarray, batch)
    first, order = jax.numpy.array([[5, 6]] * 4), np.array([1, 0])
    assert_allclose(after(first, order), after(first[:, order], order[::-1]), atol=1e-5)


def test_a_gradient_can_be_exported():
    model, params, batch = random_model("elliott/mlm")
    gradient = jax.jit(jax.grad(lambda params: losses_of(model, params, batch).sum()))
    exported = jax.export.export(gradient)(params)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-5), exported.call(params), gradient(params)
    )
