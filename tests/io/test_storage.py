"""Data sets, runs and studies at URLs, on an S3 server on loopback."""

import asyncio
import contextvars
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import fsspec
import jax
import pytest
import s3fs
from cluster import free_port, hosts_running
from helpers import TINY, as_arguments, contents, invoke, last_state, metrics_of, spawn
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.distributed import hosts
from mmcap.io import storage
from mmcap.io.files import PathLike
from mmcap.io.storage import FLAG
from mmcap.io.validation import checked, takes_urls
from mmcap.runs.run import Run

CONFIG, GERMAN = "elliott/mlm", TINY | {"data.target": "de"}
DATA, RUN, OUT = "s3://bucket/data", "s3://bucket/run", "s3://bucket/out"
WRITES = ("put_object", "delete_object")


@pytest.fixture(scope="module")
def server():
    """A client of an S3 server. No client may look anywhere else for the server, or for keys."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or "_proxy" in name.lower():
                patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})  # read on import
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.1)
                client = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
                client.mkdir("bucket")
                yield client
            finally:
                process.kill()


@pytest.fixture(autouse=True)
def store(server, tmp_path, monkeypatch):
    """An empty bucket, empty mirrors and an empty working folder, which has to stay empty."""
    monkeypatch.setenv("MMCAP_MIRROR", str(tmp_path / "mirrors"))
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    empty()
    yield server
    assert not list(working.iterdir())


def client():
    return s3fs.S3FileSystem(use_listings_cache=False)


def empty():
    for key in client().find("bucket"):
        client().rm_file(key)


def put(folder, url):
    client().pipe({f"{url}/{name}": content for name, content in contents(folder).items()})


def stored(url):
    root = url.removeprefix("s3://")
    return {Path(key).relative_to(root): client().cat_file(key) for key in client().find(url)}


def intercept(patch, handler):
    """Send each request of the driver through `handler(method, key, send)`, to inject a fault."""
    usual = s3fs.S3FileSystem._call_s3

    def call(self, method, *arguments, **options):
        send = lambda: usual(self, method, *arguments, **options)  # noqa: E731
        return handler(method, options.get("Key", ""), send)

    patch.setattr(s3fs.S3FileSystem, "_call_s3", call)


def test_a_run_trains_and_resumes_at_a_url_as_in_a_folder(data, trained, tmp_path, capsys):
    put(data, DATA)
    mmcap.train(CONFIG, DATA, RUN, GERMAN | {"train.max_epochs": 2})
    said = capsys.readouterr().err
    shutil.rmtree(tmp_path / "mirrors")
    mmcap.train(CONFIG, DATA, RUN, GERMAN)
    said += capsys.readouterr().err
    assert f"resuming {RUN} after epoch 2" in said
    assert "mirrors" not in said

    copy, local = storage.fetched(RUN), trained(CONFIG)
    assert metrics_of(copy) == metrics_of(local)
    jax.tree.map(assert_array_equal, last_state(copy), last_state(local))
    assert sorted(Run(copy).checkpoints.steps()) == sorted(Run(local).checkpoints.steps())
    assert stored(RUN) == contents(copy)
    assert Run(copy).metadata.data.path == DATA
    assert mmcap.evaluate(RUN, "test") == mmcap.evaluate(local, "test")  # which finds its data
    assert not list((tmp_path / "mirrors").glob("*-0"))  # the writer's copy is gone


def test_everything_that_reads_takes_a_url(data, trained, tmp_path):
    put(data, DATA)
    put(run := trained(CONFIG), RUN)
    captions = mmcap.generate(run, "test")
    assert mmcap.generate([RUN], "test", data=DATA) == captions
    assert mmcap.score(captions, DATA, lang="de") == mmcap.score(captions, data, lang="de")
    (results := tmp_path / "captions.json").write_text(json.dumps(captions))
    scoring = ["score", results, "--lang", "de", "--metrics", "cider", "--references"]
    assert invoke(*scoring, DATA) == invoke(*scoring, data)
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
    assert Run(storage.fetched(OUT)).metadata.init == RUN
    with pytest.raises(MmcapError, match=f"^{OUT} was started with seed=0"):
        mmcap.train(CONFIG, data, OUT, GERMAN | {"seed": 1}, init=RUN)
    mmcap.train(CONFIG, data, OUT, keys, init=RUN)
    assert "ignored" not in capsys.readouterr().err


def test_a_failed_start_is_moved_aside_at_its_url(data, trained):
    put(trained(CONFIG), RUN)
    client().rm(f"{RUN}/checkpoints", recursive=True)
    client().rm(f"{RUN}/.lock")  # mmcap never uploads a hidden file
    before = stored(RUN)
    mmcap.train(CONFIG, data, RUN, GERMAN | {"seed": 1, "train.max_epochs": 1})
    assert stored(f"{RUN}.failed-1") == before
    assert Run(storage.fetched(RUN)).config.seed == 1


def test_prepare_pack_and_export_write_to_a_url(scenes, data, trained, tmp_path):
    features = ["--features", scenes, "--objects", scenes / "objects.npz"]
    invoke("prepare", "multi30k", scenes, "--out", DATA, *features)
    assert stored(DATA) == contents(data) == contents(storage.fetched(DATA))
    with pytest.raises(MmcapError, match=f"^{DATA} exists"):
        mmcap.prepare("multi30k", scenes, DATA)
    mmcap.prepare("multi30k", scenes, DATA, overwrite=True)
    assert set(map(str, stored(DATA))) == {"captions.jsonl", "manifest.json"}
    assert contents(storage.fetched(DATA)) == stored(DATA)

    assert f"wrote {OUT}," in invoke("pack", trained(CONFIG), "--out", OUT)
    mmcap.pack(trained(CONFIG), tmp_path / "packed")
    assert stored(OUT) == contents(tmp_path / "packed")

    assert f"wrote {OUT}-export/search.jax" in invoke("export", OUT, "--out", f"{OUT}-export")
    exported = stored(f"{OUT}-export")
    assert jax.export.deserialize(bytearray(exported[Path("search.jax")])).in_avals
    with pytest.raises(MmcapError, match=f"^{OUT}-export exists"):
        mmcap.export(OUT, f"{OUT}-export")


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
        ("simplecache::s3://bucket/run", "unsupported scheme simplecache::s3"),
        ("memory://bucket/run", "unsupported scheme memory"),
        ("s3://", "must name a bucket"),
        ("s3://bucket/../../run", "must name a bucket"),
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
        lambda: invoke("generate", trained(CONFIG), "--split", "val", "--out", OUT),
        lambda: mmcap.train(OUT, data, RUN),
        lambda: mmcap.caption([OUT]),
    ):
        with pytest.raises(MmcapError, match=f"must be a local path, not {OUT}"):
            call()
    for captions, references in (([OUT], [[OUT]]), ({1: OUT}, {1: OUT})):
        scores = mmcap.score(captions, references, metrics=["rouge_l"])
        assert scores["rouge_l"] == pytest.approx(100)
    assert not client().find("bucket")


def test_a_missing_driver_names_its_extra():
    program = "import sys; sys.modules['s3fs'] = None; import mmcap.__main__"
    arguments = [sys.executable, "-c", program, "score", "captions.txt", "--references", DATA]
    said = subprocess.run(arguments, capture_output=True, text=True).stderr
    assert (
        said == f"""error: {DATA} needs a driver. In mmcap's folder, run: pip install ".[s3]"\n"""
    )


@pytest.mark.parametrize("name", ["../../../../../escaped", "/escaped", "a/../../escaped"])
def test_a_remote_run_writes_nothing_outside_its_mirror(tmp_path, name):
    client().pipe_file(f"{RUN}/run.json", b"{}")
    client().pipe_file(f"{RUN}/{name}", b"x")
    with pytest.raises(MmcapError, match="could lead out of its folder"):
        mmcap.load(RUN)
    assert not list(tmp_path.rglob("escaped"))


def test_a_folder_of_other_files_is_neither_downloaded_nor_written(data, tmp_path):
    client().pipe_file(f"{OUT}/thesis.tex", b"x")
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
    folders = sorted(storage.fetched(url).glob("checkpoints/*"))
    assert all(len(contents(folder)) == 3 for folder in folders)
    return [int(folder.name) for folder in folders]


def test_a_writer_cut_off_at_any_request_leaves_only_whole_checkpoints(store, monkeypatch):
    def train(last=3):
        with storage.writing(RUN, whole=False) as folder:
            done = [int(path.name) for path in folder.glob("checkpoints/*")]
            for step in range(max(done, default=1), last + 1):
                hosts.on_lead(save, folder, step)

    def cut_off(method, key, send):
        if method in WRITES and next(requests) >= allowed:
            raise ConnectionError("cut off")
        return send()

    seen = set()
    for allowed in count():  # noqa: B007
        empty()
        with monkeypatch.context() as patch:
            requests = count()
            intercept(patch, cut_off)
            try:
                train()
                break
            except MmcapError as error:
                assert str(error).startswith(f"cannot upload to {RUN}: cut off.")
        if store.exists(f"{RUN}/{FLAG}"):
            with pytest.raises(MmcapError, match=f"^{RUN} is incomplete"):
                storage.fetched(RUN)
        else:
            seen.add(tuple(steps_at(RUN)))
        train(last=4)  # which also deletes whatever was left incomplete
        assert steps_at(RUN) == [3, 4]
        assert stored(RUN) == contents(storage.fetched(RUN))
    assert seen == {(), (1,), (1, 2), (1, 2, 3), (2, 3)}


def test_a_request_that_the_driver_repeats_is_no_error(monkeypatch):
    async def twice(method, key, send):
        if method in WRITES:
            await send()
        if method == "delete_object":
            raise FileNotFoundError(key)  # as Google's store answers the second request
        return await send()

    with monkeypatch.context() as patch, storage.writing(RUN, whole=False) as folder:
        intercept(patch, twice)
        for step in (1, 2, 3):
            hosts.on_lead(save, folder, step)
    assert steps_at(RUN) == [2, 3]
    assert stored(RUN) == contents(storage.fetched(RUN))


def kept_by(error):
    return Path(re.search(r"output is kept in (.+)\.$", str(error).strip())[1])


def test_a_failed_upload_keeps_the_finished_output_and_says_where(scenes, data):
    arguments = ["prepare", "multi30k", scenes, "--out", "s3://no-such-bucket/data"]
    done = spawn(*arguments, "--features", scenes, "--objects", scenes / "objects.npz")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: cannot upload to s3://no-such-bucket/")
    with pytest.raises(MmcapError) as again:
        mmcap.prepare("multi30k", scenes, "s3://no-such-bucket/data")
    assert kept_by(again.value) != kept_by(done.stderr)
    assert contents(kept_by(done.stderr)) == contents(data)


def test_a_run_whose_upload_failed_is_kept_with_its_last_epoch(data, monkeypatch):
    def refuse_second_epoch(method, key, send):
        if method == "put_object" and "checkpoints/48/" in key:
            raise PermissionError("Access Denied")
        return send()

    intercept(monkeypatch, refuse_second_epoch)
    with pytest.raises(MmcapError, match=f"^cannot upload to {RUN}: Access Denied") as failure:
        mmcap.train(CONFIG, data, RUN, GERMAN)
    assert len(Run(kept_by(failure.value)).history()) == 2
    assert len(Run(storage.fetched(RUN)).history()) == 1


def test_of_two_trainers_the_second_to_save_stops():
    with storage.writing(RUN, whole=False) as first:
        hosts.on_lead(save, first, 1)
        with (
            pytest.raises(MmcapError, match=f"^another process has written to {RUN}"),
            storage.writing(RUN, whole=False) as second,
        ):
            hosts.on_lead(save, first, 2, b"first")
            hosts.on_lead(save, second, 2, b"second")
        client().pipe_file(f"{RUN}/notes.txt", b"A user's file stops nobody.")
        hosts.on_lead(save, first, 3)
    assert steps_at(RUN) == [2, 3]
    assert b"second" not in stored(RUN).values()
    assert Path("notes.txt") in stored(RUN)


def test_of_two_writers_that_flag_one_folder_the_second_stops(store, monkeypatch):
    async def overtaken(method, key, send):
        if method == "put_object" and key.endswith(FLAG) and not next(flags):
            await store._pipe_file(f"bucket/{key}", b"another writer's")
        return await send()

    flags = count()
    intercept(monkeypatch, overtaken)
    with (
        pytest.raises(MmcapError, match=r"^another process has written"),
        storage.writing(OUT, whole=True) as folder,
    ):
        save(folder, 1)
    assert stored(OUT) == {Path(FLAG): b"another writer's"}


def test_an_output_that_appears_meanwhile_is_not_replaced(store):
    with pytest.raises(MmcapError) as failure, storage.writing(OUT, whole=True) as folder:
        save(folder, 1)
        store.pipe_file(f"{OUT}/manifest.json", b"another's")
    assert stored(OUT) == {Path("manifest.json"): b"another's"}
    assert len(contents(kept_by(failure.value))) == 4


def test_a_method_gets_mirrors_for_the_urls_among_its_arguments(store):
    class Saver:
        @checked
        @takes_urls(out="write")
        def save(self, runs: PathLike | range | Sequence[PathLike | range], out: PathLike):
            shutil.copytree(runs[0], out)
            return runs[1:]

    store.pipe_file(f"{RUN}/run.json", b"{}")
    assert Saver().save([RUN, range(3), "local"], OUT) == [range(3), "local"]
    assert stored(OUT) == stored(RUN)


def test_a_name_with_brackets_matches_no_other(store):
    store.pipe_file("bucket/run1/checkpoints/1/a", b"another run's")
    with storage.writing("s3://bucket/run[1]", whole=False) as folder:
        for step in (1, 2, 3):
            hosts.on_lead(save, folder, step)
    assert steps_at("s3://bucket/run[1]") == [2, 3]
    assert len(stored("s3://bucket/run1")) == 1


def test_a_reader_downloads_only_what_changed_and_follows_a_writer(monkeypatch):
    asked, get = [], s3fs.S3FileSystem._get_file
    with storage.writing(RUN, whole=False) as folder:
        hosts.on_lead(save, folder, 1)
        later, writer = [3, 2], contextvars.copy_context()

        async def overtaken(driver, key, *arguments, **options):
            asked.append(key)
            async with turn:
                while later:  # the trainer deletes the checkpoint that the reader is about to fetch
                    await asyncio.to_thread(writer.run, hosts.on_lead, save, folder, later.pop())
            return await get(driver, key, *arguments, **options)

        turn = asyncio.Lock()
        monkeypatch.setattr(s3fs.S3FileSystem, "_get_file", overtaken)
        assert steps_at(RUN) == [2, 3]
    asked.clear()
    (storage.fetched(RUN) / "run.json").write_bytes(b"edited")
    assert not asked
    assert contents(storage.fetched(RUN)) == stored(RUN)
    assert asked == ["bucket/run/run.json"]


SHORT = GERMAN | {"train.max_epochs": 3, "train.buckets": [[1, 12]]}
PROGRAM = f"""
import os, sys, mmcap, s3fs

async def die_halfway(driver, path, key, put=s3fs.S3FileSystem._put_file, **options):
    await put(driver, path, key, **options)
    if "checkpoints/48/params/" in key and "/d/" in key:
        os.kill(os.getpid(), 9)

if sys.argv[1] == "kill":
    s3fs.S3FileSystem._put_file = die_halfway
for run in sys.argv[2:]:
    mmcap.train("elliott/mlm", "s3://bucket/data", run, {SHORT!r})
    print(mmcap.evaluate(run, "test", metrics=["cider"]))
"""


def test_hosts_killed_in_an_upload_resume_on_empty_disks_as_if_unbroken(store, data, tmp_path):
    put(data, DATA)
    store.pipe_file("bucket/data/", b"")  # as a web console marks a folder
    disks = [{"MMCAP_MIRROR": str(tmp_path / "disks" / host)} for host in "01"]
    logs = tmp_path / "log0", tmp_path / "log1"

    with hosts_running(PROGRAM, ["kill", "s3://bucket/run"], tmp_path, disks) as (lead, other):
        assert lead.wait(300) == -signal.SIGKILL, logs[0].read_text()
        assert other.wait(30)
    partial = store.find("bucket/run/checkpoints/48")
    assert f"bucket/run/checkpoints/48/{FLAG}" in partial
    assert len(partial) > 1
    shutil.rmtree(tmp_path / "disks")

    runs = ["s3://bucket/run", "s3://bucket/unbroken"]
    with hosts_running(PROGRAM, ["go", *runs], tmp_path, disks) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], logs[0].read_text()
    assert "after epoch 1" in logs[0].read_text()
    assert "damaged" not in logs[0].read_text()
    scores = [line for text in printed for line in text.splitlines() if "cider" in line]
    assert scores == [scores[0]] * 4

    for name in ("run", "unbroken"):
        store.get(f"bucket/{name}/", f"{tmp_path}/copy/{name}/", recursive=True)
    run, unbroken = tmp_path / "copy/run", tmp_path / "copy/unbroken"
    assert len(metrics_of(run)) == 3
    assert metrics_of(run) == metrics_of(unbroken)
    jax.tree.map(assert_array_equal, last_state(run), last_state(unbroken))
    left = set(partial) & set(store.find("bucket/run"))
    assert not [name for name in left if "/d/" in name or name.endswith(".incomplete")]
