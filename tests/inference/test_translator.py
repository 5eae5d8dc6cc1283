"""The translator as users meet it: one run that captions in two languages and translates."""

import csv
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from formats import write
from helpers import SIZES, TINY, as_arguments, command, contents, invoke

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.runs.run import Run

SMALL = TINY | {
    "data.subwords": 460,
    "model.layers": 1,
    "train.learning_rate": 0.01,
    "train.warmup_steps": 20,
    "train.max_epochs": 8,
    "train.buckets": [[3, 15]],
    "decode.max_length": 16,
    "data.drop_source": 0.3,
}


@pytest.fixture(scope="module")
def english(scenes, data, tmp_path_factory):
    """A second data set: the same images, with only the English captions, each twice."""
    folder, rows = tmp_path_factory.mktemp("english"), ["image,split,caption"]
    for split in Store(data).all_splits():
        for image, (text,) in zip(split.ids, split.captions("en"), strict=True):
            rows += [f"{image},{split.name},{text}", f"{image},{split.name},{text[:-1]} ."]
    table = write(folder / "captions.csv", "\n".join(rows))
    mmcap.prepare("table", table, folder / "data", features=scenes, objects=scenes / "objects.npz")
    return folder / "data"


@pytest.fixture(scope="module")
def run(english, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("translator") / "run"
    sets = ["--data", english, "--data", data]
    invoke("train", "translator/captioner", *sets, "--out", out, *as_arguments(SMALL))
    return out


def truth(data, lang):
    return [texts[0] for texts in Store(data).split("test").captions(lang)]


def share_right(found, data, lang):
    return np.mean([a == b for a, b in zip(found, truth(data, lang), strict=True)])


@pytest.mark.parametrize(
    ("lang", "without"), [("en", None), ("de", None), ("de", "source"), ("de", "image")]
)
def test_one_run_writes_cased_sentences_for_every_task(run, data, lang, without, capsys):
    results = mmcap.generate(run, "test", data=data, lang=lang, without=without)
    assert share_right([result["caption"] for result in results], data, lang) > 0.8
    assert "warning" not in capsys.readouterr().err


def test_the_sentence_to_write_is_never_the_source(run, data):
    scores = mmcap.evaluate(run, "test", data=data, lang="en", shuffle="image")
    assert scores["bleu4"] < 40
    assert "|without:source" in scores["signature"]
    with pytest.raises(MmcapError, match="does not read the source"):
        mmcap.evaluate(run, "test", data=data, lang="en", mask_source=0.5)


def test_with_the_source_masked_the_image_takes_over(run, data):
    def bleu(**options):
        return mmcap.evaluate(run, "test", data=data, lang="de", **options)["bleu4"]

    assert bleu(mask_source=0) == bleu()
    assert bleu(mask_source=0.5) > bleu(mask_source=0.5, shuffle="image") + 10
    assert bleu(mask_source=0.5, without="image") < bleu(without="image") - 10


def test_validation_equals_evaluate_with_averaged_weights(run):
    best, scores = mmcap.inspect(run)["run"]["best"], mmcap.evaluate(run, "val")
    assert (scores["cider"], scores["perplexity"]) == (best["val_cider"], best["val_perplexity"])


def test_translate_keeps_every_line_in_its_place(run, data, tmp_path):
    sentences = truth(data, "en")
    expected = mmcap.generate(run, "test", data=data, lang="de", without="image")
    expected = [result["caption"] for result in expected]
    (tmp_path / "in.txt").write_bytes("\r\n".join(["", *sentences, " "]).encode("utf-16"))
    assert invoke("translate", tmp_path / "in.txt", "--model", run).split("\n") == [
        *("", *expected, "", "")
    ]
    assert mmcap.translate(sentences[:3], tmp_path / "out.txt", model=run) == expected[:3]
    assert (tmp_path / "out.txt").read_text().splitlines() == expected[:3]
    assert mmcap.translate([""], model=run) == [""]
    piped = subprocess.run(
        command("translate", "-", "--model", run),
        input="\n".join(sentences).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert piped.stdout.decode().splitlines() == expected
    assert not piped.stdout.isascii()


def test_translate_writes_rows_that_it_can_resume(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr("mmcap.inference.translate._CHUNK", 2)
    sentences, out = [*truth(data, "en")[:2], "", "a" * 6000, "=A dog."], tmp_path / "out.csv"
    source = write(tmp_path / "in.txt", sentences)
    for _ in range(2):
        with pytest.raises(MmcapError, match="1 of the 5 rows"):
            invoke("translate", source, "--model", run, "--out", out)
    rows = list(csv.DictReader(out.read_text(encoding="utf-8").splitlines()))
    assert [row["line"] for row in rows] == list("12345")
    assert [row["translation"] for row in rows[:3]] == mmcap.translate(sentences[:3], model=run)
    assert [bool(row["mean_logprob"]) for row in rows] == [True, True, False, False, True]
    assert ("6,000 characters" in rows[3]["error"], rows[4]["source"]) == (True, "'=A dog.")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_rows_hold_the_same_samples_and_can_be_scored(run, data, tmp_path, monkeypatch, name):
    monkeypatch.setattr("mmcap.inference.translate._CHUNK", 2)
    sentences, how = ["", *truth(data, "en")[:1] * 4], {"model": run, "temperature": 2.0}
    expected = mmcap.translate(sentences, **how)
    assert len(set(expected)) == 5
    assert mmcap.translate(sentences, tmp_path / name, **how) == expected
    references = [[text or "nichts"] for text in expected]
    assert mmcap.score(tmp_path / name, references) == mmcap.score(expected, references)


def test_attention_is_by_word_over_objects_image_and_source(run, data):
    results = mmcap.generate(run, "test", data=data, lang="de", attention=True)
    for result, sentence in zip(results, truth(data, "en"), strict=True):
        on_items, on_source = np.array(result["attention"]), np.array(result["source_attention"])
        assert result["source"] == sentence.split()
        assert on_items.shape == (len(result["caption"].split()), len(result["objects"]) + 1)
        assert on_source.shape == (len(on_items), len(result["source"]))
        totals = on_items.sum(axis=1) + on_source.sum(axis=1)  # the source's EOS has the rest
        assert ((totals > 0.3) & (totals < 1)).all()


def test_samples_depend_on_the_seed_and_not_on_the_batch(run):
    def samples(**options):
        results = mmcap.generate(run, "test", temperature=1.5, n_best=3, **options)
        return [[one["caption"] for one in result["n_best"]] for result in results]

    first = samples()
    assert first == samples(batch_size=8) != samples(seed=1)
    assert {len(own) for own in first} == {3}
    assert mmcap.generate(run, "test", top_k=1) == mmcap.generate(run, "test")


def test_an_ensemble_of_a_run_with_itself_scores_as_the_run(run):
    alone, twice = (
        json.loads(invoke("evaluate", *[run] * n, "--split", "val", "--json")) for n in (1, 2)
    )
    assert twice.pop("signature").replace("|ensemble:2", "") == alone.pop("signature")
    assert twice == pytest.approx(alone)


def test_a_packed_run_is_small_and_decodes_alike(run, data, english, tmp_path):
    invoke("pack", run, "--out", packed := tmp_path / "packed")
    assert not any(str(data.parent).encode() in content for content in contents(packed).values())
    parameters = mmcap.inspect(run)["run"]["parameters"]
    assert (packed / "weights.safetensors").stat().st_size < 2.2 * parameters
    assert mmcap.generate(packed, "test", data=english) == mmcap.generate(run, "test")
    with pytest.raises(MmcapError, match="Pass --data"):
        mmcap.generate(packed, "test")
    with pytest.raises(MmcapError, match=r"packed.*--init"):
        mmcap.train("translator/captioner", [english, data], packed, SMALL)
    (packed / "weights.safetensors").write_bytes(b"\x08" + b"\0" * 20)
    with pytest.raises(MmcapError, match=r"weights\.safetensors is damaged"):
        mmcap.generate(packed, "test", data=data)


def test_an_export_translates_with_sentencepiece_and_jax_alone(run, data, tmp_path):
    import jax
    from sentencepiece import SentencePieceProcessor

    mmcap.export(run, tmp_path, lang="de", without="image")
    pieces = SentencePieceProcessor(model_file=str(tmp_path / "subwords.model"))
    rows = pieces.encode(sentences := truth(data, "en"))
    source = np.int32([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    search = jax.export.deserialize(bytearray((tmp_path / "search.jax").read_bytes()))
    found = pieces.decode(search.call({"source": source}).tolist())
    assert found == mmcap.translate(sentences, model=run)


def test_a_caption_that_an_earlier_data_set_has_is_not_trained_twice(run, data):
    vocabulary, split = Run(run).vocabulary, Store(data).split("train")
    tokens = {
        lang: sum(min(16, len(vocabulary.encode(own[0]))) for own in split.captions(lang))
        for lang in ("en", "de")
    }
    assert len(split) == SIZES["train"]
    assert mmcap.inspect(run)["run"]["best"]["train_tokens"] == 2 * tokens["en"] + tokens["de"]


def test_resuming_needs_the_same_data_sets_and_under_decay_the_same_epochs(run, english, data):
    for sets, overrides, message in (
        ([data], {}, "began with"),
        ([data, english], {}, "another data set"),
        ([data, data], {}, "each data set once"),
        ([english, data], {"train.max_epochs": 9}, "train.max_epochs=8"),
    ):
        with pytest.raises(MmcapError, match=message):
            mmcap.train("translator/captioner", sets, run, SMALL | overrides)


def test_a_text_only_set_trains_beside_one_with_features(scenes, english, tmp_path, capsys):
    mmcap.prepare("multi30k", scenes, tmp_path / "text")
    sets = [english, tmp_path / "text"]
    brief = {"train.max_epochs": 1, "train.loader": "tf.data", "train.steps_per_dispatch": 2}
    overrides = SMALL | brief | {"data.target": "de", "data.more_targets": "EN"}
    with pytest.raises(MmcapError, match="no such features"):
        mmcap.train("translator/captioner", tmp_path / "text", tmp_path / "run", overrides)
    mmcap.train("translator/captioner", sets, tmp_path / "run", overrides)
    tasks = mmcap.inspect(tmp_path / "run")["run"]["tasks"]
    assert tasks == ["de from a sentence in en", "en from the image"]
    mmcap.generate(tmp_path / "run", "val", without="source")
    assert "never trained to write de from the image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, mlm: mmcap.generate(run, "val", lang="fr"), "writes en, de, and not 'fr'"),
        (lambda run, mlm: mmcap.generate(run, "val", without="image"), "from the image only"),
        (lambda run, mlm: mmcap.generate(run, "val", without="imag"), "Did you mean image"),
        (lambda run, mlm: mmcap.generate(mlm, "val", without="image"), "reads both"),
        (lambda run, mlm: mmcap.generate([run, mlm], "val"), "different vocabularies"),
        (lambda run, mlm: mmcap.generate([run, run], "val", attention=True), "an ensemble"),
        (
            lambda run, mlm: mmcap.generate(run, "val", temperature=0),
            r"temperature \(--temperature\) is 0",
        ),
        (lambda run, mlm: mmcap.generate(run, "val", seed=1, beam=2), "Leave out --beam"),
        (lambda run, mlm: mmcap.evaluate(run, "val", mask_source=50), "from 0 to 1"),
        (lambda run, mlm: mmcap.translate(["a"], model=mlm), "reads no sentence"),
        (
            lambda run, mlm: mmcap.translate(["a"], model=run, lang="en"),
            "en from the image, and reads no sentence",
        ),
        (lambda run, mlm: mmcap.translate(["", "a" * 6000], model=run), "line 2"),
        (lambda run, mlm: mmcap.translate(["a"], model="nowhere"), "no such folder"),
    ],
)
def test_a_request_that_cannot_be_met_is_named(run, trained, call, message):
    with pytest.raises(MmcapError, match=message):
        call(run, trained("elliott/mlm"))


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("translator/text", "data.subwords=100", r"alone are \d+. Raise it"),
        ("translator/text", "model.words=false", "set one of"),
        ("translator/text", "model.heads=3", "multiple of model.heads"),
        ("translator/text", "data.target=en", "both 'en'"),
        ("translator/text", "data.more_targets=en", "both 'en'"),
        ("translator/captioner", "data.more_targets=fr", "unknown data.more_targets 'fr'"),
        ("translator/captioner", "data.drop_source=0.7", "cannot exceed 1"),
        ("translator/captioner_scst", "seed=0", "--init"),
        ("elliott/mlm", "data.more_targets=de", "writes one language"),
    ],
)
def test_a_config_that_cannot_train_is_named(data, tmp_path, config, overrides, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.train(config, data, tmp_path / "run", overrides)
    assert not contents(tmp_path)


def test_damaged_subwords_are_named(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for content in (b"", b"junk"):
        (copy / "subwords.model").write_bytes(content)
        with pytest.raises(MmcapError, match=r"subwords\.model|do not belong"):
            mmcap.translate(["a"], model=copy)
