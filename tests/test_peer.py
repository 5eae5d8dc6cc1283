"""The benchmark's PyTorch peer does the same work as mmcap."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny_smolvlm
import torch
from flax.traverse_util import flatten_dict
from helpers import ROOT

SMALL = ["model.hidden=16", "train.batch_size=10", "train.buckets=[[8, 30]]"]
SIDES = ["pytorch", "pytorch" if torch.cuda.is_available() else "pytorch-onednn", "pytorch-graphs"]


@pytest.fixture(params=["mlm", "mat", "translator"])
def workload(request, tmp_path, monkeypatch):
    """Write a small workload with so many training captions, and give its work and config."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import workload, works

    def write(captions, *overrides):
        model = works.MODELS[request.param]
        model = replace(model, vocabulary=100, features=min(8, model.features))
        workload.write(tmp_path, model, {"train": captions, "val": 2, "test": 20})
        workload.prepare(tmp_path, model)
        clipping = ["train.clip_norm=1"] if request.param != "mlm" else []  # as in their recipes
        work = works.Work("", request.param)
        return work, work.config([*SMALL, *clipping, *overrides])

    return write


def as_torch(params):
    from bench.peer import weights

    flat = flatten_dict(jax.device_get(params), sep=".")
    return weights.as_torch({key: torch.tensor(np.array(x)) for key, x in flat.items()})


@pytest.mark.parametrize("side", SIDES)
def test_one_update_from_the_same_weights_is_the_same(side, workload, tmp_path, monkeypatch):
    from bench import ours, peer

    job = workload(10, "model.dropout=0", "data.mask_source=0")
    trainers, peers = [], []
    make_trainer, make_optimisers = ours._trainer, peer.train._optimisers
    monkeypatch.setattr(
        ours, "_trainer", lambda *x: trainers.append(make_trainer(*x)) or trainers[0]
    )
    our_epoch = ours.training("mmcap", *job, tmp_path)
    before = as_torch(trainers[0].state.params)

    monkeypatch.setattr(
        peer.train, "_optimisers", lambda *x: peers.append(x[0]) or make_optimisers(*x)
    )
    tokens, loss = our_epoch()
    assert peer.training(side, *job, tmp_path)() == (tokens, pytest.approx(loss, rel=1e-5))
    theirs = peers[0].state_dict()
    for name, after in as_torch(trainers[0].state.params).items():
        change = after - before[name]
        assert change.abs().max() > 0, name
        # Adam's first step is ill-conditioned for a single weight whose gradient is near zero.
        assert (theirs[name].cpu() - after).norm() < 1e-3 * change.norm(), name


def test_the_benchmark_fails_when_the_losses_disagree(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench.compare import check_losses

    check_losses("mat", {"mmcap": 3.4, "pytorch": 3.5})
    for loss in (4.9, float("nan")):
        with pytest.raises(SystemExit, match="not do the same work"):
            check_losses("mat", {"mmcap": 3.4, "pytorch": loss})


def test_the_peer_decodes_to_the_same_captions(workload, tmp_path):
    from bench import ours, peer

    work, config = workload(400)
    ours.train_briefly(config, tmp_path)
    job = (replace(work, beam=config.decode.beam), config, tmp_path)
    expected = ours.decoding("mmcap", *job)()
    for side in SIDES[1:]:
        decode = peer.decoding(side, *job)
        assert decode() == decode() == expected, side


@pytest.mark.parametrize("workload", ["transformer"], indirect=True)
def test_ctranslate2_runs_the_same_transformer(workload, tmp_path):
    """Greedy search, since its beam search has another rule for stopping."""
    pytest.importorskip("ctranslate2")
    from bench import ctranslate, ours

    work, config = workload(400, "model.layers=2")
    ours.train_briefly(config, tmp_path)
    job = (replace(work, beam=1), config, tmp_path)
    count, texts = ours.decoding("mmcap", *job)()
    assert ctranslate.decoding("ctranslate2", *job)() == (count, texts)
    assert len(set(texts)) > 3


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The benchmark's inputs for a tiny SmolVLM and for T5-small, by the names of the two."""
    root = tmp_path_factory.mktemp("pretrained")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        from bench import ours, published, works

        published.write_photographs(root / "smolvlm", 4, None)
        published.write_sentences(root / "t5", 6, None)
        tiny_smolvlm.save(root / "tiny")
        for name, base in {"smolvlm": str(root / "tiny"), "t5": "t5-small"}.items():
            ours.fetch(base, works.WORKS[name], root / name)
        yield {name: root / name for name in works.PRETRAINED}


def pretrained_job(name, folders, *overrides):
    from bench.works import WORKS

    return WORKS[name], WORKS[name].config(list(overrides)), folders[WORKS[name].model]


@pytest.mark.parametrize("name", ["smolvlm", "smolvlm-tokens"])
def test_transformers_writes_the_same_captions(name, pretrained):
    from bench import ours, peer

    job = pretrained_job(name, pretrained, "decode.max_length=6")
    count, texts = ours.captioning("mmcap", *job)()
    assert count == 4 and all(texts)
    for side in SIDES[:2]:
        assert peer.captioning(side, *job)() == (count, texts)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH")
def test_llama_cpp_writes_the_same_captions(pretrained):
    from bench import llama, ours

    *_, folder = job = pretrained_job("smolvlm", pretrained, "decode.max_length=6")
    llama.convert(folder)
    try:
        caption = llama.captioning("llama.cpp", *job)
        assert caption() == caption() == ours.captioning("mmcap", *job)()
    finally:
        llama.close()
    with pytest.raises(ConnectionRefusedError):
        caption()


@pytest.mark.parametrize("name", ["lora", "lora-tokens"])
def test_peft_takes_the_same_steps(name, pretrained):
    """An epoch is one batch, so the second epoch's loss shows the first update."""
    from bench import ours, peer

    job = pretrained_job(name, pretrained, "train.learning_rate=0.02", "train.batch_size=8")
    epoch = ours.fine_tuning("mmcap", *job)
    losses = [epoch()[1], epoch()[1]]
    assert losses[1] < losses[0] - 0.1
    for side in SIDES[:2]:
        epoch = peer.fine_tuning(side, *job)
        assert [epoch(), epoch()] == [(20, pytest.approx(loss, abs=1e-3)) for loss in losses]


def test_ctranslate2_and_the_script_run_the_same_t5(pretrained):
    pytest.importorskip("ctranslate2")
    from bench import ctranslate, ours, published
    from bench.peer import t5

    work, config, folder = pretrained_job("t5", pretrained)
    job = (replace(work, beam=1), config, folder)
    count, texts = ours.translating("mmcap", *job)()
    assert count == 6 and "Mann" in texts[0]
    ctranslate.convert(folder)
    assert ctranslate.translating("ctranslate2", *job)() == (count, texts)
    assert t5.translate(folder / published.BASE, published.sentences(folder, work), 1, 80) == texts
