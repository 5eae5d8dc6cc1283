"""A program that was written against a release keeps working, and gets the same results."""

import json

import jax
import pytest
import released
from helpers import ROOT

import mmcap
from mmcap.config.loading import shipped_names


@pytest.fixture(params=sorted((ROOT / "tests/frozen/releases").iterdir()), ids=lambda x: x.stem)
def release(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_every_name_stays(release):
    assert set(release["names"]) <= set(mmcap.__all__)
    assert set(release["shipped"]) <= set(shipped_names())


def test_every_function_takes_its_arguments_as_before(release):
    current = released.functions()
    for name, old in release["functions"].items():
        new = current[name]
        positional = [one for one in old if one["kind"] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert [one for one in old if one not in new] == [], name
        added = [one for one in new if one not in old and not one["kind"].startswith("VAR_")]
        assert [one for one in added if "inspect._empty" in one["default"]] == [], name


def test_every_command_takes_its_arguments_and_options_as_before(release):
    def arguments(parameters):
        return [one for one in parameters if one["kind"] == "argument"]

    current = json.loads(json.dumps(released.commands()))
    for name, old in release["commands"].items():
        new = current[name]
        assert arguments(new) == arguments(old), name
        assert [one for one in old if one not in new] == [], name
        assert [one for one in new if one not in old and one["required"]] == [], name


def test_every_config_key_keeps_its_default_and_its_shipped_values(release):
    current = released.configs()
    for name, old in release["configs"].items():
        assert {key: current[name].get(key, "gone") for key in old} == old, name


def test_the_shipped_models_write_what_they_wrote(release):
    def compare(old, new):
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old)

    current = released.outputs()
    old, new = release["outputs"], {name: current[name] for name in release["outputs"]}
    new["describe"] = [
        {key: ours[key] for key in theirs}
        for theirs, ours in zip(old["describe"], new["describe"], strict=True)
    ]
    jax.tree.map(compare, old, new)
