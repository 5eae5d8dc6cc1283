"""Data sets, runs and studies at URLs, in fsspec's in-memory store."""

import json
import shutil
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import fsspec
import jax
import pytest
from helpers import TINY, as_arguments, contents, invoke, last_state, metrics_of
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.base import console, hosts, mirror, urls
from mmcap.base.arguments import checked, takes_urls
from mmcap.base.remote import FLAG, Remote
from mmcap.runs.run import Run

CONFIG, GERMAN = "elliott/mlm", TINY | {"data.target": "de"}
DATA, RUN, OUT = "memory://bucket/data", "memory://bucket/run", "memory://bucket/out"
STORE = fsspec.filesystem("memory")


def put(folder, url):
    for name, content in contents(folder).items():
        STORE.pipe_file(f"{url}/{name}", content)


def stored(url):
    root = url.removeprefix("memory:/")
    return {Path(key).relative_to(root): STORE.cat_file(key) for key in STORE.find(url)}


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    """An empty store, empty mirrors and an empty working folder, which has to stay empty."""
    monkeypatch.setenv("MMCAP_MIRROR", str(tmp_path / "mirrors"))
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    yield
    STORE.store.clear()
    STORE.pseudo_dirs[:] = [""]
    assert not list(working.iterdir())


@pytest.fixture(autouse=True)
def wired(monkeypatch):
    """Apply the declarations that these functions do not carry themselves."""
    for owner, name, uses in [
        (mmcap, "prepare", {"out": "write"}),
        (mmcap, "ablate", {"out": "update"}),
        (mmcap, "inspect", {"path": "read"}),
        (mmcap, "score", {"references": "read"}),
        (mmcap.Model, "dataset", {"path": "read"}),
        (mmcap.data.Dataset, "__init__", {"path": "read"}),
    ]:
        plain = getattr(owner, name).__wrapped__
        monkeypatch.setattr(owner, name, checked(takes_urls(**uses)(plain)))
    show = console._console.print
    monkeypatch.setattr(console._console, "print", lambda x, **k: show(urls.named(x), **k))


def test_a_run_trains_and_resumes_at_a_url_as_in_a_folder(data, trained, tmp_path, capsys):
    put(data, DATA)
    mmcap.train(CONFIG, DATA, RUN, GERMAN | {"train.max_epochs": 2})
    said = capsys.readouterr().err
    shutil.rmtree(tmp_path / "mirrors")
    mmcap.train(CONFIG, DATA, RUN, GERMAN)
    said += capsys.readouterr().err
    assert f"resuming {RUN} after epoch 2" in said
    assert "mirrors" not in said

    copy, local = mirror.fetched(RUN), trained(CONFIG)
    assert metrics_of(copy) == metrics_of(local)
    jax.tree.map(assert_array_equal, last_state(copy), last_state(local))
    assert sorted(Run(copy).checkpoints.steps()) == sorted(Run(local).checkpoints.steps())
    assert stored(RUN) == contents(copy)
    assert Run(copy).metadata.data.path == DATA
    assert mmcap.evaluate(RUN, "test") == mmcap.evaluate(local, "test")  # which finds its data
    assert not list((tmp_path / "mirrors").glob("*-0"))  # the writer's copy is gone


def test_everything_that_reads_takes_a_url(data, trained):
    put(data, DATA)
    put(run := trained(CONFIG), RUN)
    captions = mmcap.generate(run, "test")
    assert mmcap.generate([RUN], "test", data=DATA) == captions
    assert mmcap.score(captions, DATA, lang="de") == mmcap.score(captions, data, lang="de")
    assert mmcap.inspect(DATA) == mmcap.inspect(data)
    assert json.loads(invoke("inspect", RUN, "--json")) == json.loads(
        invoke("inspect", run, "--json")
    )
    model = mmcap.load(RUN)
    jax.tree.map(assert_array_equal, model.params, mmcap.load(run).params)
    expected = next(mmcap.data.Dataset(data, lang="de").inputs("val", batch_size=8))["image"]
    for dataset in (mmcap.data.Dataset(DATA, lang="de"), model.dataset(DATA)):
        assert_array_equal(next(dataset.inputs("val", batch_size=8))["image"], expected)


def test_a_run_starts_from_a_url_and_records_it(data, trained, capsys):
    put(trained(CONFIG), RUN)
    keys = as_arguments(GERMAN | {"train.max_epochs": 1})
    for _ in range(2):
        invoke("train", CONFIG, "--data", data, "--out", OUT, "--init", RUN, *keys)
    assert Run(mirror.fetched(OUT)).metadata.init == RUN
    with pytest.raises(MmcapError, match=f"^{OUT} was started with seed=0"):
        mmcap.train(CONFIG, data, OUT, GERMAN | {"seed": 1}, init=RUN)
    mmcap.train(CONFIG, data, OUT, keys, init=RUN)
    assert "ignored" not in capsys.readouterr().err


def test_a_failed_start_is_moved_aside_at_its_url(data, trained):
    put(trained(CONFIG), RUN)
    STORE.rm(f"{RUN}/checkpoints", recursive=True)
    STORE.rm(f"{RUN}/.lock")  # mmcap never uploads a hidden file
    before = stored(RUN)
    mmcap.train(CONFIG, data, RUN, GERMAN | {"seed": 1, "train.max_epochs": 1})
    assert stored(f"{RUN}.failed-1") == before
    assert Run(mirror.fetched(RUN)).config.seed == 1


def test_prepare_and_pack_write_to_a_url(scenes, data, trained, tmp_path):
    features = ["--features", scenes, "--objects", scenes / "objects.npz"]
    invoke("prepare", "multi30k", scenes, "--out", DATA, *features)
    assert stored(DATA) == contents(data) == contents(mirror.fetched(DATA))
    with pytest.raises(MmcapError, match=f"^{DATA} exists"):
        mmcap.prepare("multi30k", scenes, DATA)
    mmcap.prepare("multi30k", scenes, DATA, overwrite=True)
    assert set(map(str, stored(DATA))) == {"captions.jsonl", "manifest.json"}
    assert contents(mirror.fetched(DATA)) == stored(DATA)

    assert f"wrote {OUT}," in invoke("pack", trained(CONFIG), "--out", OUT)
    mmcap.pack(trained(CONFIG), tmp_path / "packed")
    assert stored(OUT) == contents(tmp_path / "packed")


def test_a_study_at_a_url_is_not_trained_twice(data, tmp_path):
    (study := tmp_path / "study.yaml").write_text("{systems: {mlm: elliott/mlm}, metrics: [cider]}")
    keys = GERMAN | {"train.max_epochs": 1}
    rows, files = mmcap.ablate(study, data, OUT, keys, seeds=[0]), stored(OUT)
    assert Path("results.csv") in files
    # Orbax's marker names the folder that it was written to, and nothing reads it.
    assert {x.name for x in files if b"mirrors" in files[x]} <= {"commit_success.txt"}
    assert mmcap.ablate(study, data, OUT, keys, seeds=[0]) == rows
    assert stored(OUT) == files
    scores = mmcap.evaluate(f"{OUT}/runs/all-mlm-seed0", "test", metrics=["cider"])
    assert (
        scores["cider"] == json.loads(files[Path("scores/all-mlm-seed0.json")])["scores"]["cider"]
    )


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1/run", "ftp://127.0.0.1/run is a URL of the unsupported scheme ftp"),
        ("nothing://bucket/run", "unsupported scheme nothing"),
        ("simplecache::memory://bucket/run", "unsupported scheme simplecache::memory"),
        ("memory://", "must name a bucket"),
        ("memory://bucket/../../run", "must name a bucket"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(data, url, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.train(CONFIG, data, url)
    with pytest.raises(MmcapError, match=message):
        invoke("train", CONFIG, "--data", data, "--out", url)


def test_other_paths_are_never_urls_and_sentences_may_be(data, trained):
    for call in (
        lambda: mmcap.generate(trained(CONFIG), "test", OUT),
        lambda: invoke("export", trained(CONFIG), "--out", OUT),
        lambda: mmcap.train(OUT, data, RUN),
        lambda: mmcap.caption(iter([OUT])),
    ):
        with pytest.raises(MmcapError, match=f"must be a local path, not {OUT}"):
            call()
    assert mmcap.score([OUT], [[OUT]], metrics=["rouge_l"])["rouge_l"] == pytest.approx(100)
    assert not STORE.store


def test_a_missing_driver_names_its_extra(monkeypatch):
    def missing(url):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setitem(sys.modules, "fsspec", SimpleNamespace(url_to_fs=missing))
    with pytest.raises(MmcapError, match=r"install .\.\[s3\]"):
        mmcap.load("s3://bucket/run")


@pytest.mark.parametrize("name", ["../../../../../escaped", "/escaped", "a/../../escaped"])
def test_a_remote_run_writes_nothing_outside_its_mirror(trained, tmp_path, name):
    put(trained(CONFIG), RUN)
    STORE.pipe_file(f"{RUN}/{name}", b"x")
    with pytest.raises(MmcapError, match="could lead out of its folder"):
        mmcap.load(RUN)
    assert not list(tmp_path.rglob("escaped"))


def test_a_folder_of_other_files_is_neither_downloaded_nor_written(data, tmp_path):
    STORE.pipe_file(f"{OUT}/thesis.tex", b"x")
    with pytest.raises(MmcapError, match=f"^{OUT} is not an mmcap data set, run or study"):
        mmcap.load(OUT)
    with pytest.raises(MmcapError, match=f"^{OUT} exists"):
        mmcap.train(CONFIG, data, OUT)
    with pytest.raises(MmcapError, match=f"^{RUN} is not an mmcap run"):
        mmcap.load(RUN)
    assert stored(OUT) == {Path("thesis.tex"): b"x"}
    assert not list(tmp_path.rglob("thesis.tex"))


def save(folder, step, content=b"weights"):
    """Write what a trainer would: a new checkpoint, in the place of all but the previous one."""
    for name in ("run.json", *(f"checkpoints/{step}/{part}" for part in ("a", "b/c", "d"))):
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    shutil.rmtree(folder / f"checkpoints/{step - 2}", ignore_errors=True)


def steps_at(url):
    """The checkpoints that a reader sees. Each has to be whole."""
    folders = sorted(mirror.fetched(url).glob("checkpoints/*"))
    assert all(len(contents(folder)) == 3 for folder in folders)
    return [int(folder.name) for folder in folders]


def test_a_writer_cut_off_at_any_request_leaves_only_whole_checkpoints(monkeypatch):
    def train(last=4):
        with mirror.writing(RUN, whole=False) as folder:
            done = [int(path.name) for path in folder.glob("checkpoints/*")]
            for step in range(max(done, default=1), last + 1):
                hosts.on_lead(save, folder, step)

    def limited(request, requests, allowed):
        def call(*arguments, **options):
            if next(requests) >= allowed:
                raise ConnectionError("cut off")
            return request(*arguments, **options)

        return call

    seen = set()
    for allowed in count():
        STORE.store.clear()
        STORE.pseudo_dirs[:] = [""]
        with monkeypatch.context() as patch:
            requests = count()
            for name in ("pipe_file", "put_file", "rm_file"):
                patch.setattr(STORE, name, limited(getattr(STORE, name), requests, allowed))
            try:
                train()
                break
            except MmcapError as error:
                assert str(error).endswith(f"{RUN}: cut off.")
        if STORE.exists(f"{RUN}/{FLAG}"):
            with pytest.raises(MmcapError, match=f"^{RUN} is incomplete"):
                mirror.fetched(RUN)
        else:
            seen.add(tuple(steps_at(RUN)))
        train()
        assert steps_at(RUN) == [3, 4]
        train(last=5)  # the next save deletes whatever was left incomplete
        assert stored(RUN) == contents(mirror.fetched(RUN))
    assert seen == {(), (1,), (1, 2), (1, 2, 3), (2, 3), (2, 3, 4), (3, 4)}


def test_of_two_trainers_the_second_to_save_stops():
    with mirror.writing(RUN, whole=False) as first:
        hosts.on_lead(save, first, 1)
        with (
            pytest.raises(MmcapError, match=f"^another process has written to {RUN}"),
            mirror.writing(RUN, whole=False) as second,
        ):
            hosts.on_lead(save, first, 2, b"first")
            hosts.on_lead(save, second, 2, b"second")
        STORE.pipe_file(f"{RUN}/notes.txt", b"A user's file stops nobody.")
        hosts.on_lead(save, first, 3)
    assert steps_at(RUN) == [2, 3]
    assert b"second" not in stored(RUN).values()
    assert Path("notes.txt") in stored(RUN)


def test_an_output_that_appears_meanwhile_is_not_replaced():
    with (
        pytest.raises(MmcapError, match=f"finished output is in {OUT}-2"),
        mirror.writing(OUT, whole=True) as folder,
    ):
        save(folder, 1)
        STORE.pipe_file(f"{OUT}/run.json", b"another's")
    assert stored(OUT) == {Path("run.json"): b"another's"}
    assert steps_at(f"{OUT}-2") == [1]


def test_a_reader_downloads_only_what_changed_and_follows_a_writer(monkeypatch):
    asked, download = [], Remote.download
    with mirror.writing(RUN, whole=False) as folder:
        hosts.on_lead(save, folder, 1)
        later = [3, 2]

        def overtaken(remote, names, scratch):
            asked.extend(names)
            while later:  # the trainer deletes the checkpoint that the reader is about to fetch
                hosts.on_lead(save, folder, later.pop())
            return download(remote, names, scratch)

        monkeypatch.setattr(Remote, "download", overtaken)
        assert steps_at(RUN) == [2, 3]
    asked.clear()
    (mirror.fetched(RUN) / "run.json").write_bytes(b"edited")
    assert not asked
    assert contents(mirror.fetched(RUN)) == stored(RUN)
    assert asked == ["run.json"]
