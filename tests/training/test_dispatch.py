"""Many steps in one dispatch, resident or streamed, held to the steps that the host builds."""

import signal
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from formats import write
from helpers import TINY, last_state, metrics_of
from numpy.testing import assert_array_equal

import mmcap
from mmcap import MmcapError
from mmcap.config.keys import Config, DataConfig, TrainConfig
from mmcap.data.batches import Examples, SourceSentences, SplitInputs, Task
from mmcap.data.feed import Feed
from mmcap.data.rows import Ragged, offsets_of, tables_of
from mmcap.data.scaling import Scaling, terms_of
from mmcap.data.stream import in_threads, prefetched
from mmcap.distributed import devices
from mmcap.runs.run import Run
from mmcap.text.vocabulary import SpecialTokens
from mmcap.training import dispatch, self_critical

GERMAN = TINY | {"data.target": "de"}
RESIDENT = {"train.resident": True, "train.steps_per_dispatch": 7}
STREAMED = {"train.loader": "tf.data", "train.steps_per_dispatch": 5}
IMAGES = 90


def assert_same_run(one, other):
    assert metrics_of(one) == metrics_of(other)
    jax.tree.map(assert_array_equal, last_state(one), last_state(other))


@pytest.mark.parametrize(
    ("config", "keys"),
    [("elliott/mlm", RESIDENT), ("elliott/mlm", STREAMED), ("mat/mat_adam", RESIDENT)],
)
def test_every_loader_gives_the_same_run_to_the_bit(trained, data, tmp_path, config, keys):
    mmcap.train(config, data, tmp_path, GERMAN | keys)
    assert_same_run(tmp_path, trained(config))


VARIED = GERMAN | {
    "train.max_epochs": 2,
    "train.buckets": [[1, 7], [1, 12]],
    "train.warmup_steps": 9,
    "train.decay": "cosine",
}


@pytest.mark.parametrize("together", [False, True])
def test_steps_of_several_shapes_rates_and_seeds_share_a_dispatch(data, tmp_path, together):
    text = "{systems: {m: elliott/mlm}, seeds: [0, 1], metrics: [cider]}"
    study = write(tmp_path / "s.yaml", text)
    mmcap.ablate(study, data, tmp_path / "each", VARIED, together=together)
    with pytest.MonkeyPatch.context() as patch:
        make_steps, layouts = dispatch.make_steps, set()
        patch.setattr(dispatch, "make_steps", lambda *a: layouts.update(a[3]) or make_steps(*a))
        mmcap.ablate(study, data, tmp_path / "many", VARIED | RESIDENT, together=together)
    assert len(layouts) == 2
    for seed in range(2):
        assert_same_run(*(tmp_path / way / f"runs/all-m-seed{seed}" for way in ("each", "many")))


def test_a_signal_saves_after_its_dispatch_and_another_loader_resumes(trained, data, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    make_steps = dispatch.make_steps

    def signalling(*arguments):
        def update(state, schedule, chunk):
            if int(state.step) == 31:
                signal.raise_signal(signal.SIGINT)
            return make_steps(*arguments)(state, schedule, chunk)

        return update

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dispatch, "make_steps", signalling)
        mmcap.train("elliott/mlm", data, tmp_path, GERMAN | RESIDENT)
    assert Run(tmp_path).checkpoints.resume().step == 38
    mmcap.train("elliott/mlm", data, tmp_path, GERMAN | STREAMED)
    assert_same_run(tmp_path, trained("elliott/mlm"))


SCALINGS = {
    "image": Scaling(1.7, [0.1, -2, 3, 0.4, 5, 0]),
    "objects": Scaling(0.3, [1, 2, 0.3, -4, 0.5, 6]),
    "source_vector": Scaling(3.1),
}


def random_parts():
    """Parts that differ in their inputs, their data set and the type of their features."""
    random = np.random.default_rng(0)

    def sentences(count):
        return Ragged.of([random.integers(4, 50, n) for n in random.integers(1, 40, count)])

    def part(arrays, names, sources=None):
        counts = random.integers(0, 4, IMAGES)
        objects = Ragged(random.integers(300, size=counts.sum()), offsets_of(counts))
        task, rows = Task("en", frozenset(names), None), random.permutation(120)[:IMAGES]
        inputs = SplitInputs(task, arrays, rows, objects, sources, scalings=SCALINGS)
        images = random.integers(IMAGES, size=1003)
        return inputs, Examples(
            sentences(len(images)), images, np.zeros_like(images), SpecialTokens()
        )

    half = {"image": (120, 6), "object_features": (300, 6)}
    half = {name: random.normal(size=shape).astype(np.float16) for name, shape in half.items()}
    only_objects = {"object_features": random.normal(size=(300, 6))}
    for arrays in (half, only_objects):
        arrays["object_scores"] = np.ones(300)
    offsets = np.arange(IMAGES + 1) * 2
    words = SourceSentences(sentences(2 * IMAGES), offsets)
    vectors = SourceSentences(random.normal(size=(2 * IMAGES, 3)).astype(np.float32), offsets)
    return [
        part(half, {"image", "objects", "source", "language"}, words),
        part(half, {"image", "source_vector"}, vectors),
        part(only_objects, {"image", "objects"}),
        part({"object_scores": np.ones(300)}, {"source"}, words),
    ]


NOISY = Config(
    data=DataConfig(drop_source=0.2, drop_image=0.2, mask_source=0.1),
    train=TrainConfig(batch_size=100, loader="plain"),
)


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("parts", [1, 4])
def test_a_chunk_holds_the_batches_that_the_host_would_build(parts, resident, monkeypatch):
    monkeypatch.setattr(devices, "_UPLOAD_BYTES", 500)
    feed = Feed(random_parts()[:parts], NOISY, most_shapes=2)
    tables = tables_of(feed.stored)
    assert tables["image"].dtype == (np.float16 if parts == 1 else np.float32)
    layouts, locate = feed.chunks(3, tables)
    chunk, on_device = locate(np.arange(len(feed))), {}
    if resident:
        on_device = {name: devices.upload(table) for name, table in tables.items()}
    else:
        chunk |= {name: table[chunk[name]] for name, table in tables.items()}
    batch_of = jax.jit(dispatch._batch, static_argnums=0)
    for step, expected in enumerate(feed.epoch(3)):
        rows = {name: x[:, step] for name, x in chunk.items()}
        batch = batch_of(feed.layouts[layouts[step]], rows, on_device, terms_of(SCALINGS))
        assert batch.keys() == expected.keys()
        for name in batch:
            assert_array_equal(np.asarray(batch[name]), expected[name], strict=True)


def test_four_shapes_hold_the_same_batches_with_more_padding():
    parts = random_parts()[:1]
    many, few = Feed(parts, NOISY, compile_cost=0), Feed(parts, NOISY, 0, most_shapes=4)
    assert len(many.layouts) > len(few.layouts) == 4
    for narrow, wide in zip(many.epoch(1), few.epoch(1), strict=True):
        for name in narrow.keys() - {"tokens"}:
            spare = np.subtract(wide[name].shape, narrow[name].shape)
            assert_array_equal(wide[name], np.pad(narrow[name], [(0, n) for n in spare]))
    chosen = replace(NOISY, train=TrainConfig(buckets=[(4, n) for n in (20, 25, 30, 35, 40)]))
    assert len(Feed(parts, chosen, most_shapes=4).layouts) == 5


def test_an_accelerator_pads_self_critical_samples_to_four_widths(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    widths = {n: self_critical._width(np.arange(80)[None, None] < n, 0) for n in range(1, 81)}
    assert set(widths.values()) == {20, 40, 60, 80}
    assert all(width >= n for n, width in widths.items())


def test_features_are_resident_on_an_accelerator_where_they_fit(monkeypatch):
    tables = tables_of([inputs.stored for inputs, _ in random_parts()[:1]])
    size = sum(table[np.arange(table.shape[0])].nbytes for table in tables.values())
    monkeypatch.setattr(devices, "free_bytes", lambda: 2 * size)
    assert not dispatch._is_resident(None, tables)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert dispatch._is_resident(None, tables)
    assert not dispatch._is_resident(False, tables)
    monkeypatch.setattr(devices, "free_bytes", lambda: size)
    assert not dispatch._is_resident(None, tables)
    assert dispatch._is_resident(True, tables)
    monkeypatch.setattr(devices, "free_bytes", lambda: size - 1)
    with pytest.raises(MmcapError, match=r"Set train\.resident=false"):
        dispatch._is_resident(True, tables)


def test_the_next_item_is_made_while_one_is_used_and_its_error_arrives():
    second_begun = threading.Event()

    def items():
        yield 1
        second_begun.set()
        raise MmcapError("unreadable")

    stream = prefetched(items())
    assert next(stream) == 1
    assert second_begun.wait(60)
    with pytest.raises(MmcapError, match="unreadable"):
        next(stream)


def test_threads_keep_the_order_and_take_few_items_ahead():
    second_done, items = threading.Event(), iter(range(100))

    def work(item):
        if item == 0:
            assert second_done.wait(60)
        second_done.set()
        if item == 4:
            raise MmcapError("unreadable")
        return -item

    results = in_threads(work, items, threads=2, ahead=3)
    assert [next(results) for _ in range(4)] == [0, -1, -2, -3]
    with pytest.raises(MmcapError, match="unreadable"):
        next(results)
    assert next(items) == 7


def test_threads_give_their_finished_work_before_the_error_of_the_next_item():
    results = in_threads(str, (6 // n for n in (1, 2, 0)), threads=2, ahead=3)
    assert [next(results), next(results)] == ["6", "3"]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_tasks_with_different_inputs_share_the_four_shapes():
    assert len(Feed(random_parts()[:2], NOISY, 0, most_shapes=4).layouts) == 4
