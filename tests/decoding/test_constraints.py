"""Constraints on the text, held to exhaustive search, and the other ways to steer a search."""

import json
import re
from collections import Counter
from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import by_position, invoke, losses_of, random_model, spawn
from numpy.testing import assert_allclose, assert_array_equal

import mmcap
from mmcap import MmcapError, decoding
from mmcap.data import Vocabulary
from mmcap.decoding import DecodeOptions, SpecialTokens, decode
from mmcap.decoding.constraints import NEVER, whole_characters, wording
from mmcap.decoding.sampling import agreement
from mmcap.text.tokenizer import Tokenizer
from mmcap.text.vocabulary import Subwords

PAD, BOS, EOS, UNK = SpecialTokens()
WORDS = Vocabulary(["a", "red", "dog"], drop_unknown=False)
# Each set of options, and what it demands of a caption with a space at both ends.
DEMANDS = {
    "prefix": ({"prefix": "A red"}, lambda text: text.startswith(" a red ")),
    "min_length": ({"min_length": 3}, lambda text: len(text.split()) >= 3),
    "forbid": ({"forbid": "Red, a dog"}, lambda text: not re.search(" red | a dog ", text)),
    "require": ({"require": "red dog,a"}, lambda text: " red dog " in text and " a " in text),
    "all": (
        {"prefix": "dog", "require": "red", "forbid": "dog red", "min_length": 2},
        lambda text: text.startswith(" dog ") and " red " in text and " dog red " not in text,
    ),
}
SENTENCES = [[*words, EOS] for length in range(5) for words in product((4, 5, 6), repeat=length)]
TARGETS = np.array([sentence + [PAD] * (5 - len(sentence)) for sentence in SENTENCES])


def search(setup, **options):
    run = partial(decode, setup[0], slots=3, vocabulary=WORDS)
    return jax.jit(run)(*setup[1:], DecodeOptions(max_length=5, **options))


@cache
def small(name):
    return random_model(name, *(["model.layers=1"] if "trans" in name else []), words=len(WORDS))


def log_probs(setup, image, targets):
    model, params, batch = setup
    forced = {key: np.repeat(x[image : image + 1], len(targets), 0) for key, x in batch.items()}
    forced |= {"targets": targets, "tokens": np.insert(targets[:, :-1], 0, BOS, axis=1)}
    return -(np.array(losses_of(model, params, forced)) * (targets != PAD)).sum(axis=1)


@pytest.mark.parametrize(
    ("name", "demand"),
    [
        *(("elliott/mlm", demand) for demand in DEMANDS),
        *((name, "all") for name in ("mat/mat", "translator/multimodal", "transformer/tiny")),
    ],
)
def test_a_wide_beam_finds_the_best_captions_that_meet_the_constraints(name, demand):
    setup, (options, is_met) = small(name), DEMANDS[demand]
    allowed = np.array([row for row in TARGETS if is_met(f" {WORDS.decode(row)} ")])
    assert 3 < len(allowed) < len(TARGETS)
    found = search(setup, beam=330, n_best=3, **options)
    for image in range(4):
        scores = log_probs(setup, image, allowed)
        best = np.argsort(-scores)[:3]
        assert_array_equal(found.tokens[image], allowed[best])
        assert_allclose(found.scores[image], scores[best], rtol=1e-4)


@pytest.mark.parametrize(
    ("demand", "how"),
    [
        ("require", {}),
        ("all", {}),
        ("prefix", {"top_p": 0.8, "n_best": 30}),
        ("forbid", {"top_p": 0.8, "n_best": 30}),
        ("forbid", {"top_k": 1}),
    ],
    ids=str,
)
def test_greedy_search_and_sampling_meet_the_constraints(demand, how):
    options, is_met = DEMANDS[demand]
    for row in search(small("elliott/mlm"), **options, **how).tokens.reshape(-1, 5):
        assert is_met(f" {WORDS.decode(row)} ")


def test_a_narrow_beam_puts_a_required_word_where_it_fits_best():
    """It is never the likeliest word, and it costs least at the second step."""
    steps = by_position(*([0, 0, -9, 0, 9, 0, dog] for dog in (0, 7, 0)), [0, 0, 20, 0, 9, 0, 0])
    found = decoding.search(*steps, DecodeOptions(require="dog"), vocabulary=WORDS)
    assert WORDS.decode(found.tokens[0, 0]) == "a dog a"


@pytest.fixture(scope="module")
def pieces():
    text = ["A dog, a hotdog and dogs go.", "Der „Hund“ läuft.", "小狗在跑"] * 9
    return Subwords.learn(text, 300, lowercase=False)


def accepts(automaton, tokens):
    state = 0
    for token in tokens:
        if automaton.needed[state, token] == NEVER:
            return False
        state = automaton.following[state, token]
    return automaton.needed[state, EOS] == 0


@pytest.mark.parametrize(
    ("phrase", "text", "has_it"),
    [
        ("dog", "A Dog.", True),
        ("dog", "dog", True),
        ("dog", "a dog's ball", True),
        ("dog", "a hotdog", False),
        ("a dog", "a,  dog", True),
        ("a dog", "a hot dog", False),
        ("Hund", "Der „Hund“ läuft.", True),
        ("狗在", "小狗在跑", True),
        ("狗跑", "小狗在跑", False),
    ],
)
def test_words_are_matched_in_the_text_however_subwords_spell_it(pieces, phrase, text, has_it):
    usual = pieces.encode(text)[:-1]
    letters = [pieces.tokens.index("▁")]
    for letter in text.replace(" ", "▁"):
        letters.append(
            pieces.tokens.index(letter if letter in pieces.tokens else f"<0x{ord(letter):02X}>")
        )
    for tokens in (usual, letters):
        assert accepts(wording(pieces, None, (phrase,), ()), tokens) == has_it
        assert accepts(wording(pieces, None, (), (phrase,)), tokens) != has_it


def test_a_required_word_is_not_met_by_a_longer_one(pieces):
    assert not accepts(wording(pieces, None, ("dog",), ()), pieces.encode("dogs go")[:-1])


def test_a_phrase_is_matched_among_chinese_characters():
    vocabulary = Vocabulary(list("小狗猫"), False, Tokenizer("char", "zh"))
    automaton = wording(vocabulary, None, ("小狗",), ())
    assert [accepts(automaton, tokens) for tokens in ([6, 4, 5], [4, 6, 5])] == [True, False]


def test_the_automaton_of_utf8_accepts_what_python_decodes(pieces):
    edges = [
        0x41,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xE0,
        0xED,
        0xEF,
        0xF0,
        0xF4,
        0xF5,
    ]
    token = {byte: pieces.tokens.index(f"<0x{byte:02X}>") for byte in edges}
    for values in product(edges, repeat=4):
        is_valid = "\ufffd" not in bytes(values).decode(errors="replace")
        assert accepts(whole_characters(pieces), map(token.get, values)) == is_valid


def test_sampling_never_writes_part_of_a_character(pieces):
    steps, options = (
        by_position([0.0] * len(pieces)),
        DecodeOptions(seed=0, n_best=200, max_length=6),
    )

    def broken(**given):
        found = decoding.search(*steps, options, **given).tokens[0]
        return sum("\ufffd" in pieces.decode(row) for row in np.asarray(found))

    assert broken() > 100
    assert broken(vocabulary=pieces) == 0


@pytest.mark.parametrize(("top_p", "temperature"), [(0.3, 1), (0.75, 1), (0.75, 0.3), (1, 1)])
def test_top_p_samples_from_the_fewest_tokens_that_reach_it(top_p, temperature):
    row = np.array([5, 5, 0.2, 5, 1.5, 0, 1, -1, 0.5])
    odds = np.exp(row / temperature) * [0, 0, 1, 0, 1, 1, 1, 1, 1]
    order = np.argsort(-odds)
    odds[order[np.cumsum(odds[order]) - odds[order] >= top_p * odds.sum()]] = 0
    options = DecodeOptions(top_p=top_p, temperature=temperature, n_best=10_000, max_length=1)
    counts = np.bincount(np.ravel(decoding.search(*by_position(row), options).tokens), minlength=9)
    assert_array_equal(counts > 0, odds > 0)
    assert_allclose(counts / 10_000, odds / odds.sum(), atol=0.015)


def test_each_group_takes_the_best_token_after_the_penalty_for_the_groups_before():
    setup, strength = small("elliott/mlm"), 1.5
    found = search(setup, beam=3, groups=3, diversity=strength, n_best=3)
    for image in range(4):
        captions = [[], [], []]
        for _ in range(5):
            uses = Counter()
            for caption in captions:
                if EOS not in caption:
                    tokens = (EOS, 4, 5, 6)
                    rows = np.array([[*caption, token, *[PAD] * 5][:5] for token in tokens])
                    merits = log_probs(setup, image, rows) - [strength * uses[x] for x in tokens]
                    caption.append(tokens[merits.argmax()])
                    uses[caption[-1]] += 1
        real = np.isfinite(found.scores[image])
        rows = np.array(found.tokens[image][real])
        assert sorted(map(tuple, rows)) == sorted({(*x, *[PAD] * 5)[:5] for x in captions})
        assert_allclose(found.scores[image][real], log_probs(setup, image, rows), rtol=1e-4)
    assert np.isfinite(found.scores[:, 1]).any()


def test_groups_without_a_penalty_are_the_same_narrow_beam():
    setup = small("elliott/mlm")
    diverse, plain = search(setup, beam=6, groups=3, diversity=0), search(setup, beam=2)
    assert_array_equal(diverse.tokens, plain.tokens)


def similarity(first, second):
    f1 = []
    for n in range(1, 5):
        a, b = (Counter(zip(*(x[k:] for k in range(n)), strict=False)) for x in (first, second))
        f1.append(2 * (a & b).total() / max(1, a.total() + b.total()))
    return np.mean(f1)


def test_minimum_bayes_risk_returns_the_samples_that_agree_most_with_the_others():
    setup = small("elliott/mlm")
    samples, chosen = (
        search(setup, seed=3, temperature=0.5, n_best=12),
        search(setup, seed=3, mbr=12, n_best=2),
    )
    for own, best in zip(samples.tokens.tolist(), chosen.tokens.tolist(), strict=True):
        words = [[token for token in row if token > EOS] for row in own]
        merits = [(sum(similarity(a, b) for b in words) - similarity(a, a)) / 11 for a in words]
        assert_allclose(agreement(jnp.array(own), SpecialTokens()), merits, atol=1e-6)
        assert_allclose([merits[own.index(row)] for row in best], sorted(merits)[:-3:-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "cat"}, "--require has the word 'cat'"),
        ({"prefix": "a cat"}, "--prefix has the word 'cat'"),
        ({"prefix": "!"}, "cannot write"),
        ({"forbid": "dog,,red"}, "commas"),
        ({"require": "red dog", "forbid": "dog"}, "clash"),
        ({"prefix": "a dog", "forbid": "dog"}, "--prefix has a word"),
        ({"prefix": "a a a a", "require": "red dog"}, "need 6 tokens"),
        ({"min_length": 5}, "Raise --max-length"),
        ({"beam": 4, "groups": 3}, "must divide"),
        ({"diversity": 1}, "Pass --groups"),
        ({"beam": 4, "groups": 2, "require": "dog"}, "only one"),
        ({"mbr": 3, "n_best": 4}, "only 3 samples"),
        ({"top_p": 1.5}, "--top-p"),
        ({"require": "dog", "top_k": 3}, "--require needs a search"),
        ({"require": "dog", "mbr": 3}, "--require needs a search"),
    ],
)
def test_constraints_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(MmcapError, match=message):
        search(small("elliott/mlm"), **options)


def test_constraints_on_the_text_need_the_models_vocabulary():
    with pytest.raises(MmcapError, match="pass the `vocabulary`"):
        decode(*small("elliott/mlm"), DecodeOptions(prefix="a"))
    with pytest.raises(MmcapError, match="not the model's"):
        decode(*random_model("elliott/mlm"), DecodeOptions(prefix="a"), vocabulary=WORDS)


def test_the_shipped_translator_follows_the_constraints():
    given = {"prefix": "Die zwei", "require": "draußen", "forbid": "Hunde"}
    (text,) = mmcap.translate(["Two dogs play in the snow."], model="transformer-en-de", **given)
    assert text.startswith("Die zwei ")
    assert re.search(r"\bdraußen\b", text) and not re.search(r"\bHunde\b", text)
    assert "Schnee" in text


def test_other_words_need_no_new_compilation():
    model, source = mmcap.load("translator-en-de"), ["Two dogs play in the snow."]
    model.translate(source, prefix="Zwei", require="Schnee", forbid="Hunde")
    with jax.no_tracing():
        (text,) = model.translate(source, prefix="Die zwei", require="Park", forbid="Schnee,im")
    assert text.startswith("Die zwei ")
    assert "Park" in text and not re.search(r"\b(Schnee|im)\b", text)


def test_the_commands_and_an_export_take_constraints(trained, data, tmp_path):
    run, how = trained("elliott/mlm"), ["--beam", 2, "--require", "im Park", "--forbid", "a|b"]
    printed = invoke(
        "evaluate", run, "--split", "test", "--json", "--out", tmp_path / "c.txt", *how
    )
    assert "|require:im%20Park|forbid:a%7Cb" in json.loads(printed)["signature"]
    captions = (tmp_path / "c.txt").read_text().splitlines()
    assert all("im park" in caption for caption in captions)
    invoke("export", run, "--out", tmp_path / "exported", *how)
    exported = jax.export.deserialize(bytearray((tmp_path / "exported/search.jax").read_bytes()))
    dataset = mmcap.data.Dataset(data, normalize=False)
    rows = exported.call({"image": next(dataset.inputs("test"))["image"]})
    assert list(map(mmcap.load(run).vocabulary.decode, rows)) == captions


def test_the_command_refuses_to_sample_with_required_words(tmp_path):
    (tmp_path / "in.txt").write_text("A dog runs.\n")
    options = ["--model", "transformer-en-de", "--require", "Hund", "--temperature", 0.7]
    done = spawn("translate", tmp_path / "in.txt", *options)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--require needs a search" in done.stderr


def test_options_that_leave_no_token_are_an_error(trained):
    with pytest.raises(MmcapError, match="allow no token"):
        mmcap.generate(trained("elliott/mlm"), "val", prefix="ein hund ein hund", no_repeat=2)


def test_a_decomposed_word_is_the_same_word(pieces):
    assert not accepts(wording(pieces, None, (), ("la\u0308uft",)), pieces.encode("läuft")[:-1])


def test_a_diverse_search_does_not_depend_on_the_other_images():
    setup, how = small("elliott/mlm"), DecodeOptions(beam=4, groups=2, n_best=4, max_length=6)
    whole, singly = (
        jax.jit(partial(decode, setup[0], slots=n))(*setup[1:], how) for n in (None, 1)
    )
    real = np.isfinite(whole.scores)
    assert_array_equal(real, np.isfinite(singly.scores))
    assert_array_equal(whole.tokens[real], singly.tokens[real])
