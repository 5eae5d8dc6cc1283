"""A command replaces only what it was told to replace, and loses neither party's work."""

import shutil
from pathlib import Path

import pytest
from formats import write
from helpers import contents

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store
from mmcap.ingest import store_writer
from mmcap.io import files, writing
from mmcap.metrics import files as scoring


def meanwhile(monkeypatch, module, name, action):
    """Run the action once, in the middle of a command."""
    original = getattr(module, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(module, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, interrupted)


def prepare(folder, caption, **options):
    table = write(folder / f"{caption}.csv", f"image,caption\na.jpg,{caption}")
    return mmcap.prepare("table", table, folder / "out", **options)


def caption_in(folder):
    return Store(folder).split("train").captions("en")[0][0]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["out", "out/notes.txt"])
def test_what_appears_during_prepare_is_kept(tmp_path, monkeypatch, name, overwrite):
    meanwhile(monkeypatch, store_writer, "write", lambda: write(tmp_path / name, "mine"))
    with pytest.raises(MmcapError, match=r"out changed while.*out-2"):
        prepare(tmp_path, "slow", overwrite=overwrite)
    assert (tmp_path / name).read_text() == "mine"
    assert caption_in(tmp_path / "out-2") == "slow"


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_slower_of_two_commands_does_not_replace_the_other(tmp_path, monkeypatch, overwrite):
    if overwrite:
        prepare(tmp_path, "old")
    write(tmp_path / "out-2", "taken")
    meanwhile(
        monkeypatch, store_writer, "write", lambda: prepare(tmp_path, "fast", overwrite=overwrite)
    )
    with pytest.raises(MmcapError, match="out-3"):
        prepare(tmp_path, "slow", overwrite=overwrite)
    assert (caption_in(tmp_path / "out"), caption_in(tmp_path / "out-3")) == ("fast", "slow")
    assert not list(tmp_path.glob(".*"))


def test_an_output_that_was_removed_meanwhile_is_no_obstacle(tmp_path, monkeypatch):
    prepare(tmp_path, "old")
    meanwhile(monkeypatch, store_writer, "write", lambda: shutil.rmtree(tmp_path / "out"))
    prepare(tmp_path, "new", overwrite=True)
    assert caption_in(tmp_path / "out") == "new"


def test_a_file_that_appears_during_scoring_is_kept(tmp_path, monkeypatch):
    path = tmp_path / "each.json"
    meanwhile(monkeypatch, scoring, "score_captions", lambda: write(path, "mine"))
    with pytest.raises(MmcapError, match=r"each-2\.json"):
        mmcap.score(["a dog"], [["a dog"]], metrics="bleu1", per_image=path)
    assert path.read_text() == "mine"
    assert files.read_json(tmp_path / "each-2.json")[0]["caption"] == "a dog"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_is_replaced_only_if_it_is_the_one_that_was_checked(
    tmp_path, monkeypatch, has_links
):
    def no_links(*_):
        raise PermissionError("this file system has no hard links")

    if not has_links:
        monkeypatch.setattr(writing.os, "link", no_links)
    path = write(tmp_path / "out.txt", "old")
    before = writing.check_output(path, overwrite=True)
    writing.write_text(path, "first", replacing=before)
    with pytest.raises(MmcapError, match="changed while"):
        writing.write_text(path, "second", replacing=before)
    assert {str(name): text for name, text in contents(tmp_path).items()} == {
        "out.txt": b"first",
        "out-2.txt": b"second",
    }


def test_errors_name_the_users_path_and_not_the_temporary_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(FileNotFoundError, match=r": 'out/a/b'$"),
        writing.staged(Path("out")) as new,
    ):
        (new / "a/b").touch()
    with (
        pytest.raises(MmcapError, match=r"^cannot read out/x:"),
        writing.staged(Path("out")) as new,
    ):
        files.read_text(new / "x")
    write(tmp_path / "file", "mine")
    with pytest.raises(NotADirectoryError, match=r": 'file/out'$"):
        writing.write_text(Path("file/out"), "text")


def test_mmcaps_own_files_must_be_utf8(tmp_path):
    prepare(tmp_path, "dog", split="prüfung")
    manifest = tmp_path / "out/manifest.json"
    manifest.write_bytes(manifest.read_text(encoding="utf-8").encode("cp1252"))
    with pytest.raises(MmcapError, match=r"manifest\.json is damaged.*UTF-8"):
        Store(tmp_path / "out")
