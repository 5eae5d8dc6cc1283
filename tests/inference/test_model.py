"""One `Model`: from a user's own weights to a run that every command opens."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from formats import write
from helpers import ROOT, TINY, command, contents, invoke, spawn
from numpy.testing import assert_array_equal
from PIL import Image

import mmcap
from mmcap import MmcapError, Model, decoding, models
from mmcap.data import Dataset, Vocabulary
from mmcap.inference.describe import as_images

ODD = decoding.SpecialTokens(pad=9, bos=3, eos=0, unk=17)


def own_loop(module, dataset, vocabulary, epochs):
    first = next(dataset.batches("train", vocabulary))
    params, optimizer = jax.jit(module.init)(jax.random.key(0), first)["params"], optax.adam(0.02)

    def loss(params, batch):
        losses = module.apply({"params": params}, batch, method="token_losses")
        return (losses * batch["weights"]).mean()

    @jax.jit
    def update(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for epoch in range(epochs):
        for batch in dataset.batches("train", vocabulary, 25, epoch=epoch):
            params, state = update(params, state, batch)
    return params


@pytest.fixture(scope="module")
def own(data):
    """A translator from a user's own loop, whose special tokens have unusual ids."""
    dataset = Dataset(data, lang="de", source="en")
    vocabulary = Vocabulary(dataset.vocabulary().words, False, special=ODD)
    module = models.Translator(len(vocabulary), hidden=32, layers=1, special=ODD)
    return Model.from_params(module, own_loop(module, dataset, vocabulary, 6), vocabulary, dataset)


def test_own_weights_with_other_special_ids_learn_and_decode(own, data):
    assert own.evaluate("val", metrics=["bleu4"], beam=3)["bleu4"] > 50
    (inputs,) = Dataset(data, lang="de", source="en").inputs("test", own.vocabulary)
    tokens = jax.jit(decoding.decode, static_argnums=0)(own.module, own.params, inputs).tokens[:, 0]
    results = own.generate("test", mean_logprob=True)
    assert [one["caption"] for one in results] == list(map(own.vocabulary.decode, tokens))
    assert (tokens[:, -1] == ODD.pad).all()
    forced = [np.mean(one["token_logprobs"]) for one in own.logprob(results, "test")]
    assert forced == pytest.approx([one["mean_logprob"] for one in results], abs=1e-4)


def test_a_saved_model_works_with_the_commands(own, data, tmp_path, monkeypatch):
    own.save(tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    scores = json.loads(invoke("evaluate", "mine", "--split", "val", "--json"))
    assert scores == mmcap.evaluate(own, "val")
    assert "translator" in invoke("inspect", "mine")
    invoke("report", "mine", "--out", "report.html", "--metrics", "cider")
    assert own.generate("val")[0]["caption"] in (tmp_path / "report.html").read_text()
    keys = TINY | {"data.target": "de", "data.source": "en", "model.layers": 1}
    keys |= {"data.subwords": None, "train.max_epochs": 1, "train.learning_rate": 1e-3}
    best = mmcap.train("translator/multimodal", data, "tuned", keys, init="mine")
    assert mmcap.load("tuned").vocabulary.special == ODD
    assert mmcap.evaluate("tuned", "val", checkpoint="last")["bleu4"] > 50
    assert best["val_bleu4"] > 50
    description = mmcap.export("mine", "exported", without="image")
    sentence = own.dataset().store.split("test").captions("en")[0][0]
    source = np.int32([[*own.vocabulary.encode(sentence)[:-1], description["special"]["pad"]]])
    search = jax.export.deserialize(bytearray((tmp_path / "exported/search.jax").read_bytes()))
    assert [own.vocabulary.decode(search.call({"source": source})[0])] == own.translate(sentence)


def test_a_metric_can_read_the_source_sentences(own):
    def lengths(captions, references):
        return mmcap.metrics.per_image([len(text) / 100 for text in references.sources])

    metric = mmcap.metrics.Metric(
        name="source_length", statistics=lengths, reduce=mmcap.metrics.mean, higher_is_better=True
    )
    mmcap.metrics.register(metric)
    try:
        sources = [texts[0] for texts in own.dataset().store.split("val").captions("en")]
        found = own.evaluate("val", metrics="source_length")["source_length"]
        assert found == pytest.approx(np.mean(list(map(len, sources))))
        scores = mmcap.metrics.score(["a"], [["a"]], metrics="source_length", sources=["four"])
        assert scores["source_length"] == pytest.approx(4)
    finally:
        del mmcap.metrics.registry.METRICS["source_length"]


def test_with_params_copies_and_checks(own):
    params = own.params
    same = own.with_params(params)
    jax.tree.map(lambda x: x.delete(), params)
    jax.tree.map(assert_array_equal, same.params, own.params)
    with pytest.raises(MmcapError, match="do not fit"):
        own.with_params({"params": own.params})


def test_an_unregistered_module_decodes_but_is_not_saved_as_its_parent(trained, tmp_path):
    class Mine(models.Elliott):
        pass

    loaded = mmcap.load(trained("elliott/mlm"))
    module = Mine(len(loaded.vocabulary), hidden=32)
    model = Model.from_params(module, loaded.params, loaded.vocabulary, loaded.dataset())
    assert model.generate("val") == loaded.generate("val")
    with pytest.raises(MmcapError, match="register"):
        model.save(tmp_path / "mine")
    assert not (tmp_path / "mine").exists()


def test_a_command_samples_as_decode_does(trained):
    model = mmcap.load(trained("elliott/mlm"))
    (inputs,) = model.dataset().inputs("test")
    options = replace(model.options, seed=5, temperature=1.5)
    found = jax.jit(decoding.decode, static_argnums=0)(model.module, model.params, inputs, options)
    results = model.generate("test", seed=5, temperature=1.5)
    assert [x["caption"] for x in results] == list(map(model.vocabulary.decode, found.tokens[:, 0]))


def test_pixels_and_folders_are_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 6, 3), np.uint8)
    Image.fromarray(pixels[0]).save(tmp_path / "a.png")
    path, *pictures = as_images([tmp_path, pixels[0], pixels[0] / 255, pixels[0, ..., :1]])
    assert path == str(tmp_path / "a.png")
    expected = [pixels[0], pixels[0], pixels[0, ..., 0], *pixels]
    for picture, own in zip([*pictures, *as_images(pixels)], expected, strict=True):
        assert_array_equal(picture, own)
    for wrong in (pixels[0].transpose(2, 0, 1), pixels[0] / 127 - 1):
        with pytest.raises(MmcapError, match="is no picture"):
            as_images(wrong)


@pytest.mark.parametrize("config", ["elliott/mlm", "mat/mat_adam"])
def test_an_unknown_word_is_no_likelier_than_any_known_word(trained, config):
    """The first config deletes unknown words, and the second reads them as UNK."""
    model = mmcap.load(trained(config))
    words = ["zebra", *model.vocabulary.words]
    unknown, *known = model.logprob([("scene00620.jpg", f"ein {x}") for x in words], "test")
    assert unknown["tokens"] == ["ein", "<unk>", "<eos>"]
    assert unknown["token_logprobs"][1] <= min(x["token_logprobs"][1] for x in known) + 1e-4


def test_a_caption_that_is_cut_off_says_so(trained, capsys):
    model = mmcap.load(trained("elliott/mlm"))
    assert model.describe(np.ones(32), max_length=3)[0]["cut_off"] is True
    assert "1 of 1 captions were cut off" in capsys.readouterr().err
    assert "cut_off" not in model.describe(np.ones(32), max_length=30)[0]


def test_every_sentence_of_a_line_is_translated(tmp_path):
    case, model = ROOT / "tests/cases/several-sentences", ("--model", "transformer-en-de")
    lines, single = (
        invoke("translate", case / name, *model) for name in ("lines.txt", "one-a-line.txt")
    )
    assert (len(lines.splitlines()), lines.split()) == (3, single.split())
    sentences = ["A man is cooking.", "A woman is reading a book.", "Mr. Smith rides a bike!"]
    file = write(tmp_path / "lines.txt", [*sentences, "", " ".join(sentences)])
    *single, empty, whole = invoke("translate", file, *model).splitlines()
    assert (empty, whole) == ("", " ".join(single))
    assert "kocht" in single[0]
    assert "liest" in single[1]


def test_a_sentence_past_the_length_limit_is_translated_in_parts():
    line = ", ".join(["two dogs play in the snow"] * 30) + ", and a woman is reading a book."
    (result,) = mmcap.load("transformer-en-de").describe(source=line)
    assert "cut_off" not in result
    assert "Buch" in result["caption"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_the_longest_line_is_translated_within_a_memory_limit(tmp_path):
    file = write(tmp_path / "long.txt", ["".join(map(chr, range(0x4E00, 0x4E00 + 2500)))])
    # A child's peak starts at the size of its parent, so a small process comes between.
    program = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    as_users_do = os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}
    arguments = [sys.executable, "-c", program, *command("translate", file)]
    arguments += ["--model", "transformer-en-de"]
    kilobytes = int(subprocess.check_output(arguments, env=as_users_do).split()[-1])
    assert kilobytes * 1024 < 1.5e9


def test_what_is_made_to_be_shared_holds_no_absolute_path(data, tmp_path):
    run = tmp_path / "run"
    keys = TINY | {"data.target": "de", "train.max_epochs": 2, "train.keep_epochs": 2}
    mmcap.train("elliott/mlm_to_lm", data, run, keys)
    mmcap.pack(run, tmp_path / "out/packed")
    mmcap.average(run, tmp_path / "out/averaged")
    mmcap.load(run).save(tmp_path / "out/saved")
    arguments = ("export", run, "--out", tmp_path / "out/exported")
    assert spawn(*arguments, JAX_TRACEBACK_IN_LOCATIONS_LIMIT="10").returncode == 0
    for name, content in contents(tmp_path / "out").items():
        for path in (tmp_path.parent, ROOT, sys.prefix):
            assert os.fsencode(path) not in content, name
    assert mmcap.evaluate(tmp_path / "out/saved", "val") == mmcap.evaluate(run, "val")


@pytest.mark.parametrize("run", ["checkpoints/transformer-en-de", "tests/frozen/v3/averaged"])
def test_zeroed_weights_are_noticed(run, tmp_path):
    weights = shutil.copytree(ROOT / run, tmp_path / "run") / "weights.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(MmcapError, match=r"weights\.safetensors is damaged"):
        invoke("inspect", tmp_path / "run")


def test_one_changed_bit_of_the_weights_is_noticed(own, tmp_path):
    own.save(tmp_path / "run")
    weights = tmp_path / "run/weights.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    with pytest.raises(MmcapError, match="checksum is wrong"):
        mmcap.load(tmp_path / "run")
