"""Features are centred and scaled by default, and stored runs keep their own treatment."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, TINY, invoke, metrics_of
from numpy.testing import assert_allclose

import mmcap
from mmcap.runs.run import Run
from mmcap.studies.study_folder import Outcome

GERMAN = TINY | {"data.target": "de"}
FIRST = ROOT / "tests/frozen/v1"


@pytest.fixture(scope="module")
def shifted(scenes, tmp_path_factory):
    """The same scenes, with image vectors and objects that are each moved and stretched."""
    folder = tmp_path_factory.mktemp("shifted")
    np.save(folder / "features.npy", np.load(scenes / "features.npy") * 37 + 200)
    objects = dict(np.load(scenes / "objects.npz"))
    np.savez(folder / "objects.npz", **objects | {"features": objects["features"] / 90 + 0.1})
    invoke(
        *("prepare", "multi30k", scenes, "--out", folder / "data"),
        *("--features", folder / "features.npy", "--feature-ids", scenes / "images.txt"),
        *("--objects", folder / "objects.npz"),
    )
    return folder / "data"


@pytest.mark.parametrize("config", ["elliott/mlm", "mat/mat_adam"])
def test_a_constant_added_or_multiplied_changes_no_score(trained, shifted, tmp_path, config):
    """Further epochs would magnify the rounding, as they do another processor's."""
    mmcap.train(config, shifted, tmp_path, GERMAN | {"train.max_epochs": 1})
    assert metrics_of(tmp_path)[0] == pytest.approx(metrics_of(trained(config))[0], rel=1e-3)
    (own,), (other,) = (mmcap.load(x).dataset().inputs("test") for x in (tmp_path, trained(config)))
    for name, array in own.items():
        assert_allclose(array, other[name], atol=1e-4)


def test_every_vector_that_a_model_reads_has_mean_zero_and_the_same_length(trained):
    model = mmcap.load(trained("elliott/mlm_to_mlm"))
    (batch,) = model.dataset().inputs("train", batch_size=600)
    for name in ("image", "source_vector"):
        assert_allclose(batch[name].mean(axis=0), 0, atol=1e-4)
        assert np.sqrt((batch[name] ** 2).sum(axis=1).mean()) == pytest.approx(8, rel=1e-4)


def test_objects_are_centred_and_their_padding_stays_zero(shifted):
    (batch,) = mmcap.data.Dataset(shifted).inputs("train", batch_size=600)
    real = np.arange(batch["objects"].shape[1])[None] < batch["object_count"][:, None]
    assert_allclose(batch["objects"][real].mean(axis=0), 0, atol=1e-3)
    assert (~real).any()
    assert not batch["objects"][~real].any()


@pytest.mark.parametrize("normalize", ["rms", False])
def test_the_other_treatments_subtract_nothing(data, scenes, normalize):
    (batch,) = mmcap.data.Dataset(data, normalize=normalize).inputs("train", batch_size=600)
    features = np.load(scenes / "features.npy")[:600]
    scale = np.sqrt((features**2).mean()) if normalize else 1
    assert_allclose(batch["image"] * scale, features, rtol=1e-5)


def test_a_run_that_starts_from_another_takes_its_treatment(data, tmp_path):
    keys = GERMAN | {"train.max_epochs": 1}
    mmcap.train("elliott/mlm", data, tmp_path / "a", keys | {"data.normalize": "rms"})
    mmcap.train("elliott/mlm", data, tmp_path / "b", keys, init=tmp_path / "a")
    parent, child = Run(tmp_path / "a"), Run(tmp_path / "b")
    assert child.config.data.normalize == "rms"
    assert child.metadata.scalings == parent.metadata.scalings
    assert not child.metadata.scalings["image"].centre


def test_a_stored_study_that_gains_a_seed_stays_uncentred_throughout(tmp_path):
    shutil.copytree(FIRST / "study/scores", tmp_path / "scores")
    stored = sorted(tmp_path.glob("scores/*.json"))
    assert json.loads(stored[0].read_text())["config"]["data.normalize"] is True
    mmcap.ablate(FIRST / "study.yaml", FIRST / "data", tmp_path, seeds=[0, 7])
    outcomes = [Outcome.load(path) for path in tmp_path.glob("scores/*.json")]
    assert len(outcomes) > len(stored)
    assert {outcome.config.data.normalize for outcome in outcomes} == {"rms"}
    runs = [Run(path) for path in tmp_path.glob("runs/*")]
    assert not any(x.centre for run in runs for x in run.metadata.scalings.values())
