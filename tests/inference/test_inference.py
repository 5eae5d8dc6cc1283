import json
import math
import shutil

import numpy as np
import oracles
import pytest
import torch
from formats import write_csv
from helpers import SIZES, TINY, invoke, metrics_of, own_inputs
from hypothesis import given
from hypothesis import strategies as st
from jax import tree
from numpy.testing import assert_allclose

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.inference.evaluation import Controls, derangement
from mmcap.inference.inputs import resolve_task

MLM, TRANSFER, MAT = "elliott/mlm", "elliott/mlm_to_lm", "mat/mat_adam"


@pytest.mark.parametrize("config", [MLM, MAT])
def test_evaluating_the_best_checkpoint_repeats_its_validation_scores(trained, config):
    best = [line for line in metrics_of(trained(config)) if line["best"]][-1]
    scores = json.loads(invoke("evaluate", trained(config), "--split", "val", "--json"))
    assert (scores["bleu4"], scores["perplexity"]) == (best["val_bleu4"], best["val_perplexity"])
    assert scores["images"] == SIZES["val"]


@pytest.fixture(scope="module")
def translating(data, tmp_path_factory):
    """A transfer run whose source model is trained, on sentences that it has to remember.

    A language model keeps only what predicts later words. So half of the English sentences
    outside the test split are said twice, and after any last word the whole sentence may be needed
    again. The validation sentences repeat too, or an epoch that remembers nothing would be kept.
    """
    folder, rows = tmp_path_factory.mktemp("translating"), [("image", "split", "lang", "caption")]
    for split in Store(data).all_splits():
        for number, (image, texts) in enumerate(zip(split.ids, split.texts, strict=True)):
            times = 2 if split.name != "test" and number % 2 == 0 else 1
            rows.append((image, split.name, "en", " ".join(texts["en"] * times)))
            rows.append((image, split.name, "de", texts["de"][0]))
    write_csv(folder / "captions.csv", rows)
    mmcap.prepare("table", folder / "captions.csv", folder / "data")
    longer = TINY | {"data.target": "de", "train.max_epochs": 20, "train.buckets": [[1, 22]]}
    longer |= {"model.hidden": 64, "model.dropout": 0.0, "train.learning_rate": 0.01}
    mmcap.train("elliott/lm_to_lm", folder / "data", folder / "run", longer)
    losses = [line["train_loss"] for line in metrics_of(folder / "run/source")]
    assert losses[-1] < losses[0] / 2
    return folder / "run"


@pytest.mark.parametrize(("config", "control"), [(MLM, "image"), (MAT, "image"), (None, "source")])
def test_a_model_needs_the_input_that_it_reads(trained, translating, config, control):
    run = trained(config) if config else translating
    real, control_scores = (mmcap.evaluate(run, "test", shuffle=s) for s in (None, control))
    assert real["cider"] > 2 * control_scores["cider"]
    assert real["perplexity"] < control_scores["perplexity"]
    assert f"shuffle:{control}" in control_scores["signature"]


def test_shuffling_an_input_that_is_not_read_is_refused(trained):
    with pytest.raises(MmcapError, match="does not read the source"):
        mmcap.evaluate(trained(MLM), "test", shuffle="source")


@given(st.integers(2, 50), st.integers(0, 99))
def test_no_image_keeps_its_own_input(count, seed):
    moved = derangement(count, seed)
    assert sorted(moved) == list(range(count))
    assert (moved != np.arange(count)).all()


def shuffled(run, split, control, seed):
    return Controls(control).apply(split, resolve_task(run.config, split), seed)


def test_the_image_and_its_objects_move_together(trained, data):
    run, split, images = (
        mmcap.load(trained(MAT)),
        Store(data).split("test"),
        np.arange(SIZES["test"]),
    )
    moved = own_inputs(run, shuffled(run, split, "image", 0)).gather(images, 3)
    expected = own_inputs(run, split).gather(derangement(len(split), 0), 3)
    tree.map(assert_allclose, moved, expected | {"index": images})


@pytest.mark.parametrize("control", [None, "image", "source"])
def test_the_source_vector_is_the_state_after_the_last_word(trained, data, control):
    run, split = mmcap.load(trained(TRANSFER)), Store(data).split("test")
    split = shuffled(run, split, control, 0) if control else split
    vectors = own_inputs(run, split).sources.sentences
    params = tree.map(lambda x: torch.tensor(np.array(x)), run.source.params)
    params |= {"output_kernel": torch.eye(32), "output_bias": 0}  # so that the logits are h
    scaling = run.source.metadata.scalings["image"]
    centre = torch.tensor(scaling.centre)
    for row, (sentence,) in enumerate(split.captions("en")[:3]):
        words = run.source.vocabulary.encode(sentence)[:-1]
        example = {
            "tokens": [run.source.vocabulary.special.bos, *words],
            "image": (torch.tensor(split.arrays["image"][split.rows[row]]) - centre)
            / scaling.scale,
        }
        assert_allclose(
            vectors[row],
            oracles.elliott(run.source.config.model, params, example)[0][-1],
            atol=1e-5,
        )


def test_new_source_sentences_are_read_on_the_fly(translating, data, tmp_path):
    run, path = translating, tmp_path / "sources.txt"
    sentences = [texts[0] for texts in Store(data).split("test").captions("en")]
    path.write_text("\n".join(reversed(sentences)))
    own, given = (
        [r["caption"] for r in mmcap.generate(run, "test", sources=s)] for s in (None, path)
    )
    assert own != given == own[::-1]


@pytest.mark.parametrize(("config", "beam"), [(MLM, 1), (MAT, 3)])
def test_the_batch_size_changes_no_caption(trained, config, beam):
    small, large = (
        mmcap.generate(trained(config), "test", beam=beam, batch_size=n) for n in (3, 64)
    )
    assert small == large


def test_generate_writes_results_that_score_as_evaluate_does(trained, data, tmp_path):
    run, as_json, as_text = trained(MLM), tmp_path / "out.json", tmp_path / "out.txt"
    for out in (as_json, as_text):
        invoke("generate", run, "--split", "test", "--out", out)
    results = json.loads(as_json.read_text())
    assert [result["image_id"] for result in results] == Store(data).split("test").ids
    assert as_text.read_text().splitlines() == [result["caption"] for result in results]
    expected = mmcap.evaluate(run, "test")
    for out in (as_json, as_text):
        scores = json.loads(invoke("score", out, "--references", data, "--lang", "de", "--json"))
        assert (scores["bleu4"], scores["cider"]) == (expected["bleu4"], expected["cider"])
    as_text.write_text("mine")
    with pytest.raises(MmcapError, match="--overwrite"):
        mmcap.generate(run, "test", as_text)
    assert as_text.read_text() == "mine"


def test_n_best_scores_are_the_log_probabilities_of_their_captions(trained):
    results = mmcap.generate(trained(MAT), "test", beam=3, n_best=3)
    found = [(r["image_id"], one["caption"], one["score"]) for r in results for one in r["n_best"]]
    assert len(set(found)) == 3 * len(results)
    forced = mmcap.logprob(trained(MAT), [row[:2] for row in found], "test")
    assert_allclose([r["logprob"] for r in forced], [row[2] for row in found], atol=1e-4)
    assert mmcap.generate(trained(MAT), "test", n_best=3) == results  # which widens the beam
    with pytest.raises(MmcapError, match="Raise --beam"):
        mmcap.generate(trained(MAT), "test", beam=1, n_best=2)


def test_log_probabilities_add_up_to_the_perplexity(trained, scenes, tmp_path):
    captions = scenes / "task1/raw/test.de"
    invoke("logprob", trained(MLM), captions, "--split", "test", "--out", tmp_path / "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    mean = sum(r["logprob"] for r in results) / sum(len(r["tokens"]) for r in results)
    assert math.exp(-mean) == pytest.approx(mmcap.evaluate(trained(MLM), "test")["perplexity"])


@pytest.mark.parametrize("config", [MLM, MAT])
def test_unknown_words_are_reported_and_no_caption_is_cut(trained, data, config):
    image = Store(data).split("test").ids[4]
    short, long = mmcap.logprob(
        trained(config), [(image, "Ein Zebra."), (image, "ein " * 40)], "test"
    )
    assert (short["tokens"], short["unknown"]) == (["ein", "<unk>", "<eos>"], ["zebra"])
    assert len(long["token_logprobs"]) == 41


def test_attention_covers_each_word_and_each_real_item(trained):
    results = mmcap.generate(trained(MAT), "test", attention=True)
    assert {len(result["objects"]) for result in results} == {1, 2}
    for result in results:
        weights = np.array(result["attention"])
        assert weights.shape == (len(result["caption"].split()), len(result["objects"]) + 1)
        assert_allclose(weights.sum(axis=1), 1, rtol=1e-5)
    with pytest.raises(MmcapError, match="no attention"):
        mmcap.generate(trained(MLM), "test", attention=True)


def test_other_data_is_accepted_if_it_fits(trained, scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "scenes")
    features = np.load(folder / "features.npy")
    np.save(folder / "features.npy", features * 0)
    np.savez(folder / "objects.npz", image_id=["scene00000.jpg"], features=features[:1], scores=[1])
    mmcap.prepare(
        "multi30k", folder, tmp_path / "blank", features=folder, objects=folder / "objects.npz"
    )
    scores = mmcap.evaluate(trained(MAT), "test", data=tmp_path / "blank")  # no image has objects
    assert scores["distinct"] == pytest.approx(100 / SIZES["test"])
    assert math.isfinite(scores["perplexity"])
    np.save(folder / "features.npy", features[:, :5])
    mmcap.prepare("multi30k", folder, tmp_path / "narrow", features=folder)
    with pytest.raises(MmcapError, match="width 32, and these have width 5"):
        mmcap.evaluate(trained(MLM), "test", data=tmp_path / "narrow")


def test_a_changed_data_set_is_noticed_by_its_fingerprint(trained, tmp_path):
    run = shutil.copytree(trained(MLM), tmp_path / "run")
    marker = json.loads((run / "run.json").read_text())
    marker["data"]["fingerprint"] = "another"
    (run / "run.json").write_text(json.dumps(marker))
    with pytest.raises(MmcapError, match=r"moved or changed\. Pass --data"):
        mmcap.evaluate(run, "test")


def test_captions_and_other_metrics_survive_a_missing_java(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = mmcap.evaluate(trained(MLM), "test", metrics="meteor,cider", out=tmp_path / "out.txt")
    assert "meteor will fail" in capsys.readouterr().err
    assert scores["meteor"] is None
    assert "needs Java" in scores["meteor_error"]
    assert scores["cider"] > 0
    assert len((tmp_path / "out.txt").read_text().splitlines()) == SIZES["test"]
