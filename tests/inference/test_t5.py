"""T5 through the commands: a tiny random one, and the published t5-small."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import tiny_t5
import tokenizers
import torch
import transformers
from formats import write_csv
from helpers import as_arguments, invoke, metrics_of
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import mmcap
from mmcap import MmcapError, models

TEXTS = [
    {"en": "a dog", "de": "Hund", "fr": "chien", "cs": "muž"},
    {"en": "a cat runs", "de": "Katze", "fr": "chat", "cs": "kočka"},
]
KEYS = {
    "train.learning_rate": 0.01,
    "train.batch_size": 8,
    "train.max_epochs": 6,
    "train.select": "perplexity",
    "train.loader": "plain",
    "decode.max_length": 8,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A base, and a run that translates two sentences into two languages."""
    home = tmp_path_factory.mktemp("t5")
    tiny_t5.save(home / "base")
    rows = [("image", "split", "lang", "caption")]
    for number, split in enumerate(["train"] * 64 + ["val"] * 2 + ["test"] * 4):
        rows += [(f"{number}.jpg", split, *pair) for pair in TEXTS[number % 2].items()]
    write_csv(home / "captions.csv", rows)
    invoke("prepare", "table", home / "captions.csv", "--out", home / "data")
    keys = as_arguments(KEYS | {"model.pretrained": str(home / "base"), "data.more_targets": "fr"})
    invoke("train", "t5/lora", "--data", home / "data", "--out", home / "run", *keys)
    return home


def their_pass(theirs, tokenizer, language, sentence, length):
    """Greedy search in transformers: the tokens, and the logits of each step."""
    ids = tokenizer.encode(f"translate English to {language}: {sentence}", add_special_tokens=False)
    found = theirs.generate(
        torch.tensor([[*ids.ids, 1]]),
        max_new_tokens=length,
        num_beams=1,
        do_sample=False,
        use_cache=False,  # which fails if the decoder is deeper than the encoder
        suppress_tokens=[0, *range(tokenizer.get_vocab_size(), theirs.config.vocab_size)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return found.sequences[0, 1:].tolist(), torch.cat(found.logits).numpy()


def assert_agreement(model, folder, sentences, length):
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    logits = jax.jit(model.module.apply)
    for lang, language in (("de", "German"), ("fr", "French")):
        ours = model.translate(sentences, lang=lang, beam=1, max_length=length)
        passes = [their_pass(theirs, tokenizer, language, x, length) for x in sentences]
        batch = model.inputs(source=sentences, lang=lang)
        batch["tokens"] = np.array([np.resize([0, *ids], length) for ids, _ in passes])
        found = logits({"params": model.all_weights}, batch)
        for row, (ids, expected) in enumerate(passes):
            assert_allclose(found[row, : len(ids)], expected[:, : found.shape[2]], atol=1e-3)
            assert ours[row].split() == tokenizer.decode(ids).split()


def test_a_random_model_agrees_with_transformers_at_every_distance(home):
    sentences = ["a dog runs", "a cat sits in the sun, and 2 dogs"]
    assert_agreement(mmcap.load(home / "base"), home / "base", sentences, 20)


def test_the_published_model_agrees_with_transformers():
    model = mmcap.load("google-t5/t5-small")
    sentences = ["A man is not wearing a helmet.", "Anna Schmidt drives a red car from 1965."]
    assert_agreement(model, model.base.published.file("model.safetensors").parent, sentences, 24)


def test_fine_tuning_learns_two_languages_and_stores_only_the_adapters(home, tmp_path):
    (tmp_path / "in.txt").write_text("a dog\na cat runs\n")
    invoke("pack", home / "run", "--out", tmp_path / "packed")
    weights = load_file(tmp_path / "packed/weights.safetensors")
    assert {name.split("/")[0] for name in weights} == {"adapters"}
    assert not any(str(home).encode() in x.read_bytes() for x in (tmp_path / "packed").iterdir())
    copy = shutil.copytree(home / "base", tmp_path / "copy")
    command = ["translate", tmp_path / "in.txt", "--model", tmp_path / "packed", "--base", copy]
    for lang in ("de", "fr"):
        assert invoke(*command, "--lang", lang).split() == [one[lang] for one in TEXTS]
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-2] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    with pytest.raises(MmcapError, match="not those of the base"):
        invoke(*command)
    keys = KEYS | {"model.pretrained": str(copy)}
    with pytest.raises(MmcapError, match="whose adapters are for"):
        mmcap.train("t5/lora", home / "data", tmp_path / "other", keys, init=home / "run")


def test_transformers_gives_the_same_translations_from_the_merged_folder(home, tmp_path):
    invoke("merge", home / "run", "--out", tmp_path / "merged")
    assert_agreement(mmcap.load(home / "run"), tmp_path / "merged", ["a dog", "a cat runs"], 8)


def test_a_sign_that_it_lacks_survives_and_capitals_stay_capitals(home):
    found = mmcap.translate(["a dog 🐕", "A CAT RUNS"], model=home / "run")
    assert found[0].endswith(" 🐕") and found[1].isupper()


def test_early_stopping_is_its_default_and_can_be_turned_off(home):
    command = ["evaluate", home / "run", "--split", "test", "--metrics", "bleu1", "--json"]
    assert "early_stopping" in json.loads(invoke(*command))["signature"]
    assert "early_stopping" not in json.loads(invoke(*command, "--no-early-stopping"))["signature"]


def test_an_export_translates(home, tmp_path):
    model = mmcap.load(home / "run")
    mmcap.export(model, tmp_path / "exported", lang="fr", beam=1)
    search = jax.export.deserialize(bytearray((tmp_path / "exported/search.jax").read_bytes()))
    tokens = search.call({"source": np.array([model.vocabulary.encode("a dog")[:-1]], np.int32)})
    assert model.vocabulary.decode(tokens[0]) == "chien"


def test_czech_and_later_variants_of_t5_are_refused(home, tmp_path):
    keys = KEYS | {"model.pretrained": str(home / "base"), "data.target": "cs"}
    with pytest.raises(MmcapError, match=r"cs sentences need letters .* lacks: ž č"):
        mmcap.train("t5/lora", home / "data", tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()
    (tmp_path / "config.json").write_text('{"model_type": "t5", "feed_forward_proj": "gated-gelu"}')
    with pytest.raises(MmcapError, match="feed_forward_proj = 'gated-gelu'"):
        mmcap.load(tmp_path)


def test_the_image_decides_what_a_masked_source_leaves_open(home, tmp_path):
    random, rows = np.random.default_rng(0), [("image", "split", "lang", "caption")]
    for number, split in enumerate(["train"] * 64 + ["val"] * 2 + ["test"] * 10):
        rows += [(number, split, "en", "a <unk>"), (number, split, "de", TEXTS[number % 2]["de"])]
    write_csv(tmp_path / "captions.csv", rows)
    vectors = np.eye(8)[np.arange(76) % 2] + random.normal(0, 0.02, (76, 8))
    np.save(tmp_path / "images.npy", vectors)
    np.save(tmp_path / "objects.npy", np.stack([vectors] * 2, axis=1))
    arrays = {"features": tmp_path / "images.npy", "objects": tmp_path / "objects.npy"}
    mmcap.prepare("table", tmp_path / "captions.csv", tmp_path / "data", **arrays)
    keys = KEYS | {"model.pretrained": str(home / "base"), "data.object_order": "file"}
    keys = as_arguments(keys)
    invoke("train", "t5/multimodal", "--data", tmp_path / "data", "--out", tmp_path / "run", *keys)
    model = mmcap.load(tmp_path / "run")
    assert model.evaluate("test", metrics="rouge_l")["rouge_l"] == pytest.approx(100)
    assert model.evaluate("test", metrics="rouge_l", shuffle="image")["rouge_l"] < 80
    assert metrics_of(tmp_path / "run")[-1]["val_perplexity"] < 1.3
    models.check(model.module, next(model.dataset().batches("train", model.vocabulary)))
    with pytest.raises(MmcapError, match="reads images"):
        mmcap.merge(model, tmp_path / "merged")


def test_a_translator_rewrites_captions_in_a_job_that_resumes(home, real, tmp_path, capsys):
    photos = sorted((real / "coco_small/images").iterdir())[:3]
    models = ["--model", "everyday", "--translator", home / "run", "--out", tmp_path / "out.csv"]
    invoke("caption", *photos[:2], *models, "--lang", "fr")
    translating = {"translator": home / "run", "lang": "fr", "out": tmp_path / "out.csv"}
    mmcap.caption(photos, model="everyday", **translating)
    assert "already has 2 rows" in capsys.readouterr().err
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    english = mmcap.load("everyday").caption(photos)
    assert [(row["lang"], row["english"]) for row in rows] == [("fr", text) for text in english]
    assert [row["caption"] for row in rows] == mmcap.translate(
        english, model=home / "run", lang="fr"
    )
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        invoke("caption", *photos, *models, "--lang", "de")
    with pytest.raises(MmcapError, match="add --translator t5-multi30k"):
        invoke("caption", photos[0], "--model", "everyday", "--lang", "fr")
