"""The work that a search leaves out: the shortlist, unread scores, padding and cache copies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import losses_of, random_model
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.decoding import DecodeOptions, SpecialTokens, decode, search

PAD, BOS, EOS, UNK = SpecialTokens()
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
        mmcap.translate(["A dog."], model="transformer-en-de", shortlist=100)
    with pytest.raises(MmcapError, match="need the whole vocabulary"):
        DecodeOptions(shortlist=100, require="dog")


def test_skipping_scores_and_padding_changes_no_other_token():
    model, params, batch = random_model("elliott/mlm")
    params["output_bias"] = params["output_bias"].at[EOS].set(-99)
    options, padding = DecodeOptions(max_length=5), np.array([False, True, False, True])
    batch["index"] = np.array([0, -1, 1, -1])
    found = jax.jit(lambda: decode(model, params, batch, options, slots=3, scored=False))
    tokens = np.asarray(found().tokens)
    assert_array_equal(tokens[~padding], jitted(model, params, batch, options).tokens[~padding])
    assert (tokens[padding, :, 1:] == PAD).all()


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("size", [8, 16])
def test_the_last_images_take_fewer_slots_and_get_the_same_captions(beam, size):
    lengths, sizes = jnp.array([1, 7, 2, 1, 0, 3, 9, 2, 1, 5]), []

    def step(state, tokens, position, rows):
        jax.debug.callback(lambda: sizes.append(len(tokens)))
        word = jnp.where(position < lengths[rows], 4 + state[:, 0] % 5, EOS)[:, None] + 0 * tokens
        logits = 9 * jax.nn.one_hot(word, 14)
        return logits.at[..., EOS].add(jnp.where(word == EOS, 0, -jnp.inf)), state + 1

    def run(slots):
        sizes.clear()
        options = DecodeOptions(beam=beam, max_length=8)
        found = jax.device_get(search(step, jnp.arange(10), options, slots=slots))
        jax.effects_barrier()
        return found

    plain = run(None)
    assert set(sizes) == {10}
    jax.tree.map(assert_array_equal, run(size), plain)
    assert min(sizes) == size // 8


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


@pytest.mark.parametrize("keys", [{}, {"beam": 4, "groups": 2}, {"top_k": 5, "n_best": 2}])
def test_the_next_sentence_takes_over_the_cache_of_one_that_is_done(keys):
    model, params, batch = random_model("transformer/tiny", "model.layers=1")
    lengths, options, steps = jnp.array([9, 2, 3, 1]), DecodeOptions(max_length=12, **keys), []

    def end_on_time(logits, prefix):
        jax.debug.callback(lambda: steps.append(len(logits)))
        is_due = (prefix.position >= lengths[prefix.rows])[:, None, None]
        is_end = (jnp.arange(logits.shape[2]) == EOS)[None, None]
        return jnp.where(is_due == is_end, logits, -jnp.inf)

    def run(slots):
        steps.clear()
        search = partial(decode, model, processors=[end_on_time], slots=slots)
        found = jax.device_get(jax.jit(search)(params, batch, options))
        jax.effects_barrier()
        return found

    whole = run(None)
    assert steps == [4] * 10
    refilled = run(2)
    assert steps == [2] * 10  # the three short ones follow each other beside the long one
    assert_array_equal(refilled.tokens, whole.tokens)
    assert_allclose(refilled.scores, whole.scores, rtol=1e-5)


@pytest.mark.parametrize("config", ["mat/mat", "transformer/tiny"])
def test_bfloat16_rounds_the_scores_only_a_little(config):
    model, params, batch = random_model(config)
    exact, rounded = (
        jitted(model, params, batch, DecodeOptions(beam=3, max_length=1, precision=name)).scores
        for name in ("float32", "bfloat16")
    )
    assert 1e-5 < abs(rounded - exact).max() < 0.1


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


def search_with_a_late_winner(certain_words, slots=None, **options):
    """An image may end at once, or write an unlikely word and then this many certain ones."""
    words = jnp.array(certain_words)

    def step(state, tokens, position, rows):
        first = jnp.full(8, -jnp.inf).at[jnp.array([EOS, 4])].set(jnp.log(jnp.array([0.9, 0.1])))
        word = jnp.where(position <= words[rows], 4, EOS)[:, None] + 0 * tokens
        later = jnp.log(jax.nn.one_hot(word, 8))
        # The last image cannot end at once, so it keeps its batch going.
        can_end = (position == 0) & (jnp.arange(len(words))[rows] < len(words) - 1)
        return jnp.where(can_end[:, None, None], first, later), state

    given = DecodeOptions(beam=2, max_length=40, length_penalty=1, **options)
    found = search(step, jnp.zeros(len(words)), given, slots=slots)
    return (found.tokens[:, 0] == 4).sum(axis=1).tolist()


@pytest.mark.parametrize("slots", [None, 1])
def test_early_stopping_gives_up_a_late_winner_however_long_its_batch_goes_on(slots):
    # log(0.1) / 32 beats log(0.9), and log(0.1) / 7 does not.
    assert search_with_a_late_winner([30, 5, 35], slots) == [31, 0, 36]
    assert search_with_a_late_winner([30, 5, 35], slots, early_stopping=True) == [0, 0, 36]


@pytest.mark.parametrize("more", [{}, {"groups": 2}])
def test_early_stopping_changes_nothing_without_a_length_penalty(more):
    model, params, batch = random_model("mat/mat")
    options = {"beam": 4, "n_best": 2, "max_length": 8, **more}
    exact = jitted(model, params, batch, DecodeOptions(**options))
    early = jitted(model, params, batch, DecodeOptions(**options, early_stopping=True))
    jax.tree.map(assert_array_equal, early, exact)


def test_early_stopping_is_signed_and_needs_a_search():
    assert "early_stopping:True" in DecodeOptions(beam=2, early_stopping=True).signature
    assert "early" not in DecodeOptions(beam=2).signature
    with pytest.raises(MmcapError, match="Leave out --early-stopping"):
        DecodeOptions(seed=0, early_stopping=True)
