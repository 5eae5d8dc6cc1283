"""Work that is done ahead of its use, by tf.data or by threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from importlib.util import find_spec
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from mmcap.data.batches import ARRAYS, Arrays


@cache
def tensorflow() -> Any:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # unset, or set by importing JAX
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its notice ignores the log level
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or it may look for Google's metadata server
    import tensorflow as tf

    for kind in ("GPU", "TPU"):
        if tf.config.get_visible_devices(kind):
            tf.config.set_visible_devices([], kind)
    return tf


T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 4
_DTYPES = {name: dtype for name, (dtype, _) in ARRAYS.items()}


def _through_tf_data(
    tf: Any, build: Callable[[int], Arrays], steps: int, dtypes: Mapping[str, Any]
) -> Iterator[Arrays]:
    """tf.data wants the same columns in every batch, so those that one lacks travel as scalars."""

    def all_columns(step: np.ndarray) -> list[np.ndarray]:
        batch = build(int(step))
        return [batch.get(name, np.zeros((), dtype)) for name, dtype in dtypes.items()]

    def load(step: Any) -> dict[str, Any]:
        types = list(map(tf.as_dtype, dtypes.values()))
        arrays = tf.numpy_function(all_columns, [step], types, stateful=False)
        return dict(zip(dtypes, arrays, strict=True))

    load = tf.autograph.experimental.do_not_convert(load)
    dataset = tf.data.Dataset.range(steps).map(load, num_parallel_calls=2, deterministic=True)
    options = tf.data.Options()
    # The tuner's thread sleeps for ever longer spans, and the epoch's end can wait for it to wake.
    options.autotune.enabled = False
    batches = dataset.prefetch(_AHEAD).with_options(options).as_numpy_iterator()
    return ({name: x for name, x in batch.items() if x.ndim} for batch in batches)


def open_stream(
    loader: str, dtypes: Mapping[str, np.dtype]
) -> Callable[[Callable[[int], Arrays], int], Iterator[Arrays]]:
    """Return a function of (build, steps) that yields build(0), ..., build(steps - 1).

    `dtypes` names the arrays whose type is not that of a `Batch`.
    """
    if loader == "plain" or find_spec("tensorflow") is None:
        return lambda build, steps: map(build, range(steps))
    tf = tensorflow()
    return lambda build, steps: _through_tf_data(tf, build, steps, {**_DTYPES, **dtypes})


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield the items, while another thread makes the next one.

    A GPU program with a loop in it can hold up the thread that started it, so the asynchronous
    dispatch of JAX is not enough to let the host work beside the device.
    """
    end: Any = object()
    context = copy_context()  # the other thread must see this one's `hosts.alone`

    def make_next() -> Any:
        return context.run(lambda: next(items, end))

    with ThreadPoolExecutor(1, "mmcap-prefetch") as worker:
        coming = worker.submit(make_next)
        while (item := coming.result()) is not end:
            coming = worker.submit(make_next)
            yield item


def in_threads(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int
) -> Generator[R, None, None]:
    """Yield the function's results in order. At most `ahead` items are taken and not yet given.

    If taking an item fails, the results of the earlier ones still come before the error.
    """
    begun: deque[Future[R]] = deque()
    waiting = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while True:
            try:
                for item in islice(waiting, ahead - len(begun)):
                    begun.append(pool.submit(copy_context().run, function, item))
            except BaseException:
                yield from (job.result() for job in begun)
                raise
            if not begun:
                return
            yield begun.popleft().result()
