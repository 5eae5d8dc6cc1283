"""Batches built ahead of the train step by tf.data, or in turn where TensorFlow is absent."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from mmcap.data.batches import Batch
from mmcap.data.tensorflow import tensorflow

_AHEAD = 4


def _through_tf_data(tf: Any, build: Callable[[int], Batch], steps: int) -> Iterator[Batch]:
    types = {name: tf.as_dtype(array.dtype) for name, array in build(0).items()}

    def load(step: Any) -> dict[str, Any]:
        arrays = tf.numpy_function(
            lambda n: list(build(int(n)).values()), [step], list(types.values()), stateful=False
        )
        return dict(zip(types, arrays, strict=True))

    load = tf.autograph.experimental.do_not_convert(load)
    dataset = tf.data.Dataset.range(steps).map(load, num_parallel_calls=2, deterministic=True)
    options = tf.data.Options()
    # The tuner's thread sleeps for ever longer spans, and the epoch's end can wait for it to wake.
    options.autotune.enabled = False
    return dataset.prefetch(_AHEAD).with_options(options).as_numpy_iterator()


def open_stream(loader: str) -> Callable[[Callable[[int], Batch], int], Iterator[Batch]]:
    """Return a function of (build, steps) that yields build(0), ..., build(steps - 1)."""
    if loader == "plain" or find_spec("tensorflow") is None:
        return lambda build, steps: map(build, range(steps))
    tf = tensorflow()
    return lambda build, steps: _through_tf_data(tf, build, steps)
