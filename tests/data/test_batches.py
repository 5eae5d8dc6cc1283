from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mmcap import MmcapError
from mmcap.config.keys import DataConfig
from mmcap.data import stream
from mmcap.data.batches import FILLER, Examples, SourceSentences, SplitInputs, Task, build_batch
from mmcap.data.feed import with_noise
from mmcap.data.plan import MAX_SHAPES, Plan, fastest_steps, interleaved
from mmcap.data.rows import select_objects
from mmcap.text.vocabulary import SpecialTokens, Vocabulary

PAD, BOS, EOS, UNK = SpecialTokens()

PAPER = [(2, 10), (4, 15), (6, 20), (8, 30)]
ARRAYS = {
    "object_offsets": np.array([0, 4, 4, 5]),
    "object_features": np.float16([[1], [2], [3], [4], [5]]),
    "object_scores": np.array([0.6, 0.9, 0.5, 0.7, 0.8]),
    "object_boxes": np.array(
        [[0, 0, 0.2, 0.2], [0.4, 0, 0.7, 0.3], [0, 0, 1, 1], [0.5, 0, 1, 0.9], [0, 0, 1, 1]]
    ),
}


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 33)), min_size=1), st.integers(1, 7))
def test_an_epoch_has_every_example_once_in_a_shape_that_holds_it(sizes, batch_size):
    sizes = np.array(sizes)
    plan = Plan(sizes, PAPER, batch_size)
    rows, shapes = plan.epoch(seed=0, epoch=1)
    assert sorted(rows[rows != FILLER]) == list(range(len(sizes)))
    assert (rows == FILLER).sum() < batch_size
    for chosen, shape in zip(rows, shapes, strict=True):
        needed = np.minimum(sizes[chosen[chosen != FILLER]], PAPER[-1])
        assert tuple(shape) == next(bucket for bucket in PAPER if (needed <= bucket).all())
    assert_array_equal(plan.epoch(seed=5, epoch=1)[1], shapes)


def test_default_shapes_are_few_and_pad_little_and_rows_follow_the_seed():
    lengths = np.random.default_rng(0).lognormal(2.4, 0.35, 400_000).astype(int) + 1
    steps = fastest_steps(lengths, 100)
    plan = Plan(np.stack([np.ones_like(lengths), lengths], 1), [(1, n) for n in steps], 100)
    rows, shapes = plan.epoch(0, 1)
    assert len(steps) <= MAX_SHAPES
    assert shapes[:, 1].sum() * 100 < 1.03 * lengths.sum()
    assert_array_equal(plan.epoch(0, 1)[0], rows)
    assert not np.array_equal(plan.epoch(1, 1)[0], rows)
    assert not np.array_equal(np.sort(plan.epoch(0, 2)[0][:, 0]), np.sort(rows[:, 0]))
    short = shapes[:, 1] < np.median(lengths)
    assert np.convolve(short, np.ones(5), "valid").max() < 5  # never five short batches in a row


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 3, 0]),
        ({"object_threshold": 0.65}, [1, 3]),
        ({"object_order": "area"}, [3, 1, 0]),
        ({"object_order": "position"}, [0, 1, 3]),
        ({"object_order": "area", "max_objects": 2}, [3, 1]),
        ({"object_order": "file", "object_threshold": 0}, [0, 1, 2, 3]),
    ],
)
def test_objects_are_filtered_and_ordered(options, expected):
    objects = select_objects(ARRAYS, np.array([2, 1, 0]), DataConfig(**options), seed=0)
    assert objects.lengths.tolist() == [1, 0, len(expected)]
    assert objects.values.tolist() == [4, *expected]


def test_random_order_follows_the_seed_and_score_order_needs_scores():
    config = DataConfig(object_order="random")
    orders = [
        tuple(select_objects(ARRAYS, np.array([0]), config, seed).values) for seed in [0, *range(9)]
    ]
    assert orders[0] == orders[1]
    assert len(set(orders)) > 2
    assert {frozenset(order) for order in orders} == {frozenset({0, 1, 3})}
    with pytest.raises(MmcapError, match="object_order=file"):
        select_objects({"object_offsets": np.array([0, 1])}, np.array([0]), DataConfig(), 0)


def test_a_batch_is_shifted_weighted_and_cut_and_objects_stand_in_for_the_image():
    images = np.arange(3)
    objects = select_objects(ARRAYS, images, DataConfig(), 0)
    columns = SplitInputs(
        Task("en", frozenset({"image", "objects"}), None), ARRAYS, images, objects
    )
    columns = replace(
        columns, sources=SourceSentences(np.arange(4.0)[:, None], np.array([0, 2, 3, 4]))
    )
    examples = Examples.encode([["a", "b a b a"], ["b"], ["a"]], Vocabulary(["a", "b"], True))
    batch = build_batch(columns, examples, np.array([1, 2, FILLER]), 4, 3, np.array([1, 1, 0]))
    assert batch["tokens"][:2].tolist() == [[BOS, 5, 4], [BOS, 5, EOS]]
    assert batch["targets"][:2].tolist() == [[5, 4, 5], [5, EOS, 0]]
    assert batch["weights"].tolist() == [[1, 1, 1], [1, 1, 0], [0, 0, 0]]
    assert batch["objects"][:2, :, 0].tolist() == [[2, 4, 1], [0, 0, 0]]
    assert batch["object_count"][:2].tolist() == [3, 0]
    assert batch["image"][:2, 0] == pytest.approx([7 / 3, 0])
    assert batch["source_vector"][:2, 0].tolist() == [1, 2]


def test_tf_data_and_the_plain_iterator_give_the_same_batches(monkeypatch):
    pytest.importorskip("tensorflow")

    def build(step):
        batch = {"image": np.full((2, step % 3), step, np.float32), "tokens": np.int32([step])}
        return batch | ({"image_mask": np.array([True, False])} if step % 2 else {})

    through_tf = stream.open_stream("tf.data", {})(build, 9)
    monkeypatch.setattr(stream, "find_spec", lambda _: None)
    plain = stream.open_stream("tf.data", {})(build, 9)
    assert type(through_tf) is not type(plain)
    for ours, theirs in zip(through_tf, plain, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_array_equal(ours[name], theirs[name], strict=True)


def test_training_hides_the_source_or_the_image_and_never_both():
    batch = {"source": np.tile([7, 8, EOS, 0], (5000, 1)), "image": np.ones((5000, 1))}
    config = DataConfig(drop_source=0.2, drop_image=0.7, mask_source=0.1)
    noisy = with_noise(batch, config, SpecialTokens(), np.random.default_rng(0).random((5000, 5)))
    silent, kept = ~noisy["source"].any(axis=1), noisy["source"][noisy["source"].any(axis=1)]
    shares = (silent.mean(), (~noisy["image_mask"]).mean(), (kept[:, :2] == UNK).mean())
    assert shares == pytest.approx((0.2, 0.7, 0.1), abs=0.02)
    assert not (silent & (~noisy["image_mask"])).any()
    assert (kept[:, 2:] == [EOS, 0]).all()


def test_the_batches_of_several_sets_are_spread_evenly():
    assert interleaved([4, 1, 2]) == [(0, 0), (2, 0), (0, 1), (1, 0), (0, 2), (2, 1), (0, 3)]
