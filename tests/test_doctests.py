"""The examples in the docstrings. They run in a folder that holds `data` and `run`."""

import doctest
import shutil
from importlib import import_module

import pytest
from helpers import ROOT

from mmcap.config.keys import KINDS
from mmcap.metrics.registry import METRICS

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("mmcap/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_docstrings_examples_run(name, data, trained, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "data")
    shutil.copytree(trained("elliott/mlm"), tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    kinds, metrics = set(KINDS), set(METRICS)
    module = import_module(name)
    text = (ROOT / f"{name.replace('.', '/')}.py").read_text(encoding="utf-8")
    found = doctest.DocTestFinder().find(module)
    assert sum(len(test.examples) for test in found) == text.count(">>> ")
    try:
        assert sum(doctest.DocTestRunner().run(test).failed for test in found) == 0
    finally:
        for registry, before in ((KINDS, kinds), (METRICS, metrics)):
            for added in registry.keys() - before:
                del registry[added]
