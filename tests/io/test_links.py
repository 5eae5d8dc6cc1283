"""A user's links in a stored folder are harmless, and none may stand in for mmcap's own files."""

import re
import shutil

import pytest
from helpers import invoke

import mmcap
from mmcap import MmcapError


def test_a_run_with_a_loggers_links_loads(trained, tmp_path):
    run = shutil.copytree(trained("elliott/mlm"), tmp_path / "run")
    (run / "wandb/run-1").mkdir(parents=True)
    (run / "wandb/latest-run").symlink_to("run-1")
    (run / "wandb/run-1/debug.log").symlink_to(tmp_path / "gone")
    (run / "checkpoints/latest").symlink_to("120")
    (run / "results.json").symlink_to(tmp_path)
    options = ["--split", "val", "--metrics", "cider"]
    assert invoke("evaluate", run, *options) == invoke("evaluate", trained("elliott/mlm"), *options)


@pytest.mark.parametrize("kind", ["data set", "run", "packed run"])
def test_no_file_that_mmcap_writes_may_be_a_link(kind, data, trained, tmp_path):
    folder = tmp_path / "folder"
    if kind == "packed run":
        mmcap.pack(trained("elliott/mlm"), folder)
    else:
        shutil.copytree(data if kind == "data set" else trained("elliott/mlm"), folder)
    open_it = mmcap.data.Dataset if kind == "data set" else mmcap.load
    for path in [*folder.iterdir(), *folder.glob("checkpoints/*/params")]:
        outside = path.rename(tmp_path / "outside")
        path.symlink_to(outside)
        with pytest.raises(MmcapError, match=re.escape(f"{path.name} is a link")):
            open_it(folder)
        path.unlink()
        outside.rename(path)
