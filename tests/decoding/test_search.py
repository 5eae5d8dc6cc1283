from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import by_position, losses_of, random_model
from numpy.testing import assert_allclose, assert_array_equal

from mmcap import MmcapError, decoding
from mmcap.config.decoding import DecodeConfig, resolve_options
from mmcap.decoding import DecodeOptions, SpecialTokens, decode
from mmcap.kernels.top_k import plain_top_k, top_k

PAD, BOS, EOS, UNK = SpecialTokens()
MODELS = ["elliott/mlm_to_mlm", "mat/mat", "translator/multimodal"]


_decode = jax.jit(partial(decode, slots=3), static_argnums=0)


def search(model, params, batch, **options):
    return _decode(model, params, batch, DecodeOptions(**options))


def run(step, state, slots=None, draws=None, **options):
    return decoding.search(step, state, DecodeOptions(**options), slots=slots, draws=draws)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("penalty", [0, 1.5])
def test_beam_one_equals_greedy(name, penalty):
    setup = random_model(name)
    by_beam = search(*setup, n_best=1, beam=1, max_length=8, length_penalty=penalty)
    greedy = search(*setup, beam=1, max_length=8, length_penalty=penalty)
    assert_array_equal(by_beam.tokens, greedy.tokens)
    assert_allclose(by_beam.scores, greedy.scores, rtol=1e-5)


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
        assert_array_equal(found.tokens[image], targets[best])
        assert_allclose(found.scores[image], scores[best], rtol=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("slots", [None, 2])
def test_each_image_ends_on_its_own_or_at_the_length_limit(beam, slots):
    lengths = jnp.array([2, 9, 0, 4, 1, 3])

    def step(state, tokens, position, rows):
        word = jnp.where(position < lengths[rows], 4 + position, EOS)[:, None] + 0 * tokens
        logits = 9 * jax.nn.one_hot(word, 14)
        # Ending early is ruled out, since a beam prefers any ending to none.
        return logits.at[..., EOS].add(jnp.where(word == EOS, 0, -jnp.inf)), state

    tokens = run(step, jnp.zeros(6), slots, beam=beam, max_length=5).tokens
    expected = [[*range(4, 4 + length), EOS, *[PAD] * 5][:5] for length in lengths.tolist()]
    assert expected[1] == [4, 5, 6, 7, 8]
    assert tokens[:, 0].tolist() == expected


@pytest.mark.parametrize(("beam", "words", "k"), [(1, 130, 1), (1, 700, 5), (4, 256, 4)])
@pytest.mark.parametrize("special", [SpecialTokens(), SpecialTokens(129, 70, 5, 0)])
def test_top_k_by_blocks_equals_its_definition(beam, words, k, special):
    random = np.random.default_rng(0)
    logits = random.normal(size=(30, beam, words)).astype(np.float32)
    logits[::2, :, special.never_written] = 9
    logits[::3, 0, :20] += 3  # several of the best in one block
    arguments = (jnp.asarray(logits), jnp.asarray(random.normal(size=(30, beam))), k, special)
    jax.tree.map(assert_array_equal, top_k(*arguments), plain_top_k(*arguments))


def test_special_tokens_are_never_written_however_likely():
    row = [0.0] * 6
    row[PAD] = row[BOS] = row[UNK] = 20
    row[5] = 5
    steps = by_position(row, row, [9, 9, 8, 9, 0, 0])
    assert run(*steps, max_length=4).tokens.tolist() == [[[5, 5, EOS, PAD]]]
    found = run(*steps, max_length=4, beam=3, length_penalty=1.0, n_best=3)
    assert set(found.tokens.ravel().tolist()) <= {4, 5, EOS, PAD}


def test_the_best_unfinished_hypothesis_is_returned_when_none_ends():
    found = run(*by_position([0, 0, -50, 0, 1, 3, 2]), max_length=5, beam=3, n_best=2)
    assert found.tokens[0, 0].tolist() == [5] * 5
    assert sorted(found.tokens[0, 1].tolist()) == [5, 5, 5, 5, 6]
    assert np.isfinite(found.scores).all()


def test_a_finished_hypothesis_comes_before_a_likelier_unfinished_one():
    found = run(
        *by_position([0, 0, 1, 0, 9, -9], [0, 0, -50, 0, 9, 8]), max_length=3, beam=2, n_best=2
    )
    assert found.tokens[0].tolist() == [[EOS, PAD, PAD], [4, 4, 4]]
    assert found.scores[0, 1] > found.scores[0, 0]


def test_the_search_stops_once_nothing_can_win():
    step, state = by_position([0, 0, 0, 0, 9, 8], [0, 0, 9, 0, 0, 0])
    calls = []

    def counted(*arguments):
        jax.debug.callback(lambda: calls.append(1))
        return step(*arguments)

    found = jax.block_until_ready(run(counted, state, beam=3))
    jax.effects_barrier()
    assert found.tokens[0, 0, :2].tolist() == [4, EOS]
    assert len(calls) == 2


def test_an_ensemble_scores_each_token_by_the_mean_of_its_members_probabilities():
    members = [random_model("mat/mat"), random_model("elliott/mlm")]
    models, batch = [model for model, _, _ in members], members[0][2]
    found = search(tuple(models), [own for _, own, _ in members], batch, beam=3, max_length=5)
    targets = np.array(found.tokens[:, 0])
    forced = batch | {"targets": targets, "tokens": np.insert(targets[:, :-1], 0, BOS, axis=1)}
    each = [np.exp(-losses_of(model, own, forced)) for model, own, _ in members]
    expected = (np.log(np.mean(each, axis=0)) * (targets != PAD)).sum(axis=1)
    assert_allclose(found.scores[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(("temperature", "k"), [(1, None), (0.5, None), (2, 3)])
def test_samples_follow_the_distribution(temperature, k):
    row = np.full(150, -30.0)
    row[[UNK, EOS, 5, 63, 64, 149]] = 3, 0, 1, 0.5, -1, 1.5
    step, _ = by_position(row)
    found = run(step, jnp.zeros(2), temperature=temperature, top_k=k, n_best=10_000, max_length=1)
    odds = np.exp(row / temperature)
    odds[[UNK, EOS, 64] if k else UNK] = 0
    tokens = np.ravel(found.tokens)
    assert_allclose(np.bincount(tokens, minlength=150) / 20_000, odds / odds.sum(), atol=0.01)
    assert_allclose(found.scores.ravel(), (row - np.log(np.exp(row).sum()))[tokens], atol=1e-5)


def test_a_sample_depends_only_on_the_seed_and_the_index():
    step, _ = by_position([0.0] * 40)

    def samples(index, seed=1):
        options = DecodeOptions(seed=seed, n_best=2, max_length=6)
        return decoding.search(step, jnp.zeros(len(index)), options, index=index).tokens.tolist()

    first, second, third = samples([7, 0, 900])
    assert first != second != third
    assert samples([900]) == [third] != samples([900], seed=2)


def test_a_beam_widens_for_n_best_unless_it_is_given_or_sampling_is_on():
    def beam(**given):
        return resolve_options(DecodeConfig(beam=3), given).beam

    assert (beam(n_best=2), beam(n_best=5), beam(n_best=5, seed=0)) == (3, 5, 1)
    with pytest.raises(MmcapError, match="Raise --beam"):
        beam(n_best=5, beam=4)


def test_sampling_a_few_images_at_a_time_changes_nothing():
    step, _ = by_position([0, 0, 0, 0, 1, 1, 1])
    whole, slots = (run(step, jnp.zeros(7), n, seed=0, n_best=3, max_length=6) for n in (None, 2))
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
    by_beam = run(*steps, max_length=6, beam=200, no_repeat=n)
    assert by_beam.scores[0, 0] == pytest.approx(best, rel=1e-5)
    samples = run(*steps, seed=0, n_best=9, max_length=6, no_repeat=n).tokens[0]
    found = [by_beam.tokens[0, 0], run(*steps, max_length=6, no_repeat=n).tokens[0, 0], *samples]
    assert all(tuple(tokens[:5].tolist()) in allowed for tokens in found)
    assert repeats(run(*steps, max_length=6).tokens[0, 0].tolist())


@pytest.mark.parametrize("options", [{}, {"beam": 2}, {"temperature": 0.01}])
def test_a_search_takes_other_special_ids_and_the_users_processors(options):
    special = SpecialTokens(pad=5, bos=6, eos=0, unk=7)
    steps = by_position([-30, 9, 8, 0, 0, 20, 20, 20], [9, 0, 0, 0, 0, 20, 20, 20])

    def first(*processors):
        how = DecodeOptions(max_length=3, **options)
        return decoding.search(*steps, how, special=special, processors=processors).tokens[0, 0]

    assert first().tolist() == [1, 0, 5]
    assert first(lambda logits, prefix: logits.at[..., 1].set(-jnp.inf)).tolist() == [2, 0, 5]


def test_twenty_temperatures_seeds_and_penalties_compile_once():
    model, params, batch = random_model("elliott/mlm")
    traces = []

    @jax.jit
    def counted(options):
        traces.append(options.samples)
        return decode(model, params, batch, options).tokens

    found = [
        counted(DecodeOptions(temperature=0.1 * n, seed=n, max_length=6)) for n in range(1, 21)
    ]
    assert len({x.tobytes() for x in map(np.asarray, found)}) > 15
    for penalty in (0, 0.5, 2):
        counted(DecodeOptions(beam=2, length_penalty=penalty, max_length=6))
    assert traces == [True, False]
    inside = jax.jit(lambda t: counted(DecodeOptions(temperature=t, seed=20, max_length=6)))
    assert_array_equal(inside(2.0), found[-1])
