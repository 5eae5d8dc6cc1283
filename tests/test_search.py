from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import losses_of, random_model
from numpy.testing import assert_allclose, assert_array_equal

from mmcap.config.keys import DecodeConfig, Sampling
from mmcap.decoding.decoder import Search, decode
from mmcap.decoding.search import beam_search, greedy, sample
from mmcap.kernels.top_k import plain_top_k, top_k
from mmcap.text.vocabulary import BOS, EOS, PAD, UNK

MODELS = ["elliott/mlm_to_mlm", "mat/mat", "translator/multimodal"]


@partial(jax.jit, static_argnums=(0, 1))
def _search(model, how, params, inputs):
    return decode([model], how, 3, [model.for_search(params)], [inputs])


def search(model, params, batch, n_best=None, **settings):
    inputs = batch | {"tokens": batch["tokens"][:, :1]}
    return _search(model, Search(DecodeConfig(**settings), n_best), params, inputs)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("penalty", [0, 1.5])
def test_beam_one_equals_greedy(name, penalty):
    setup = random_model(name)
    by_beam = search(*setup, n_best=1, beam=1, max_length=8, length_penalty=penalty)
    assert_array_equal(by_beam["tokens"], search(*setup, beam=1, max_length=8)["tokens"])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("penalty", [0, 1.5])
def test_a_wide_beam_equals_exhaustive_search(name, penalty):
    model, params, batch = random_model(name, words=7)
    sentences = [
        [*words, EOS] for length in range(4) for words in product((4, 5, 6), repeat=length)
    ]
    targets = np.array([sentence + [PAD] * (4 - len(sentence)) for sentence in sentences])
    lengths = (targets != PAD).sum(axis=1)
    found = search(model, params, batch, n_best=5, beam=108, max_length=4, length_penalty=penalty)
    for image in range(4):
        forced = {key: np.repeat(x[image : image + 1], len(targets), 0) for key, x in batch.items()}
        forced |= {"targets": targets, "tokens": np.insert(targets[:, :-1], 0, BOS, axis=1)}
        losses = np.array(losses_of(model, params, forced))
        scores = -(losses * (targets != PAD)).sum(axis=1) / lengths**penalty
        best = np.argsort(-scores)[:5]
        assert_array_equal(found["tokens"][image], targets[best])
        assert_allclose(found["scores"][image], scores[best], rtol=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_advancing_a_few_images_at_a_time_changes_nothing(beam):
    lengths = jnp.array([2, 9, 0, 4, 1, 3])

    def step(position, tokens, images):
        word = jnp.where(position < lengths[images][:, None], 4 + position, EOS)
        return 9 * jax.nn.one_hot(word, 14), position + 1

    start = (step, jnp.zeros((6, 1), int), 6, 5)
    tokens = greedy(*start, slots=2) if beam == 1 else beam_search(*start, beam, slots=2).tokens
    for row, length in zip(tokens[:, 0].tolist(), lengths.tolist(), strict=True):
        if length < 5 or beam == 1:  # a beam prefers any ending to none
            assert row == [*range(4, 4 + length), EOS, *[PAD] * 5][:5]


@pytest.mark.parametrize(("beam", "words", "k"), [(1, 130, 1), (1, 700, 5), (4, 256, 4)])
def test_top_k_by_blocks_equals_its_definition(beam, words, k):
    random = np.random.default_rng(0)
    logits = random.normal(size=(30, beam, words)).astype(np.float32)
    logits[::2, :, [PAD, BOS, UNK]] = 9
    logits[::3, 0, :20] += 3  # several of the best in one block
    arguments = (jnp.asarray(logits), jnp.asarray(random.normal(size=(30, beam))), k)
    jax.tree.map(assert_array_equal, top_k(*arguments), plain_top_k(*arguments))


def by_position(*rows):
    """A step function whose logits depend on the position alone."""

    def step(position, tokens, images):
        return jnp.array(rows, jnp.float32)[jnp.minimum(position, len(rows) - 1)], position + 1

    return step, jnp.zeros((1, 1), int), 1


def test_special_tokens_are_never_written_however_likely():
    row = [0.0] * 6
    row[PAD] = row[BOS] = row[UNK] = 20
    row[5] = 5
    steps = by_position(row, row, [9, 9, 8, 9, 0, 0])
    assert greedy(*steps, 4).tolist() == [[[5, 5, EOS, PAD]]]
    assert set(beam_search(*steps, 4, 3, 1.0, 3).tokens.ravel().tolist()) <= {4, 5, EOS, PAD}


def test_the_best_unfinished_hypothesis_is_returned_when_none_ends():
    found = beam_search(*by_position([0, 0, -50, 0, 1, 3, 2]), 5, 3, n_best=2)
    assert found.tokens[0, 0].tolist() == [5] * 5
    assert sorted(found.tokens[0, 1].tolist()) == [5, 5, 5, 5, 6]
    assert np.isfinite(found.scores).all()


def test_a_finished_hypothesis_comes_before_a_likelier_unfinished_one():
    found = beam_search(*by_position([0, 0, 1, 0, 9, -9], [0, 0, -50, 0, 9, 8]), 3, 2, n_best=2)
    assert found.tokens[0].tolist() == [[EOS, PAD, PAD], [4, 4, 4]]
    assert found.scores[0, 1] > found.scores[0, 0]


def test_the_search_stops_once_nothing_can_win():
    step, state, batch = by_position([0, 0, 0, 0, 9, 8], [0, 0, 9, 0, 0, 0])
    calls = []

    def counted(*arguments):
        jax.debug.callback(lambda: calls.append(1))
        return step(*arguments)

    found = jax.block_until_ready(beam_search(counted, state, batch, 30, 3))
    jax.effects_barrier()
    assert found.tokens[0, 0, :2].tolist() == [4, EOS]
    assert len(calls) == 2


def test_an_ensemble_scores_each_token_by_the_mean_of_its_members_probabilities():
    members = [random_model("mat/mat"), random_model("elliott/mlm")]
    models, batch = [model for model, _, _ in members], members[0][2]
    run = jax.jit(partial(decode, models, Search(DecodeConfig(beam=3, max_length=5), 1), None))
    inputs = batch | {"tokens": batch["tokens"][:, :1]}
    found = run([model.for_search(params) for model, params, _ in members], [inputs] * 2)
    targets = np.array(found["tokens"][:, 0])
    forced = batch | {"targets": targets, "tokens": np.insert(targets[:, :-1], 0, BOS, axis=1)}
    each = [np.exp(-losses_of(model, own, forced)) for model, own, _ in members]
    expected = (np.log(np.mean(each, axis=0)) * (targets != PAD)).sum(axis=1)
    assert_allclose(found["scores"][:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(("temperature", "k"), [(1, None), (0.5, None), (2, 3)])
def test_samples_follow_the_distribution(temperature, k):
    row = np.full(150, -30.0)
    row[[UNK, EOS, 5, 63, 64, 149]] = 3, 0, 1, 0.5, -1, 1.5
    draws = jnp.asarray(np.random.default_rng(0).random((1, 20_000, 1, 2), np.float32))
    found = sample(*by_position(row)[:2], draws, Sampling(temperature, k))
    odds = np.exp(row / temperature)
    odds[[UNK, EOS, 64] if k else UNK] = 0
    tokens = np.ravel(found.tokens)
    assert_allclose(np.bincount(tokens, minlength=150) / 20_000, odds / odds.sum(), atol=0.01)
    assert_allclose(found.scores[0], (row - np.log(np.exp(row).sum()))[tokens], atol=1e-5)


def test_sampling_a_few_images_at_a_time_changes_nothing():
    step, _, _ = by_position([0, 0, 0, 0, 1, 1, 1])
    draws = jnp.asarray(np.random.default_rng(0).random((7, 3, 6, 2), np.float32))
    whole, slots = (sample(step, jnp.zeros((7, 1), int), draws, Sampling(), n) for n in (None, 2))
    jax.tree.map(assert_array_equal, whole, slots)
    for row in whole.tokens.reshape(-1, 6).tolist():
        assert EOS not in row or set(row[row.index(EOS) + 1 :]) <= {PAD}


@pytest.mark.parametrize("n", [1, 2, 3])
def test_blocking_finds_the_best_sentence_that_repeats_no_n_gram(n):
    rows = [[0, 0, -40, 0, 3 + 0.01 * t, 2.2, 1.3 - 0.1 * t, 0, -1] for t in range(5)]
    rows.append([0, 0, 40, 0, 0, 0, 0, 0, 0])
    log_probs = np.array(jax.nn.log_softmax(jnp.array(rows, jnp.float32)))

    def repeats(words):
        grams = [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]
        return len(set(grams)) < len(grams)

    allowed = [words for words in product(range(4, 9), repeat=5) if not repeats(words)]
    best = max(log_probs[range(5), words].sum() for words in allowed)
    steps = by_position(*rows)
    by_beam = beam_search(*steps, 6, 200, no_repeat=n)
    assert by_beam.scores[0, 0] == pytest.approx(best, rel=1e-5)
    draws = jnp.asarray(np.random.default_rng(0).random((1, 9, 6, 2), np.float32))
    samples = sample(*steps[:2], draws, Sampling(), no_repeat=n).tokens[0]
    found = [by_beam.tokens[0, 0], greedy(*steps, 6, no_repeat=n)[0, 0], *samples]
    assert all(tuple(tokens[:5].tolist()) in allowed for tokens in found)
    assert repeats(greedy(*steps, 6)[0, 0].tolist())
