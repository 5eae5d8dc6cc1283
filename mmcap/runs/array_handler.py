"""Orbax's handler of NumPy arrays, changed so that a failure leaves no work in flight.

Orbax reads and writes all arrays at once on an event loop, and closes the loop when the first one
fails. The others then finish on a closed loop, and each prints a traceback.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import numpy as np

from mmcap.base.console import quiet_logger

with quiet_logger("absl"):  # Orbax logs as it is imported, which would configure the root logger
    import orbax.checkpoint as ocp


async def _all_or_first_error(jobs: Iterable[Awaitable[Sequence[Any]]]) -> list[Any]:
    """Wait for every job, and only then raise an error. Each job gives a list of one result."""
    results: list[Any] = []
    for result in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results += result
    return results


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        describe = super().metadata
        return await _all_or_first_error(describe([info]) for info in infos)

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        read, pairs = super().deserialize, zip(infos, args or [None] * len(infos), strict=True)
        return await _all_or_first_error(read([info], arg and [arg]) for info, arg in pairs)

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        futures, errors = [], []
        for value, info, arg in zip(values, infos, args or [None] * len(infos), strict=True):
            futures += await super().serialize([value], [info], arg and [arg])
        for future in futures:
            try:
                future.result()
            except Exception as error:  # TensorStore raises several kinds
                errors.append(error)
        if errors:
            raise errors[0]
        return []


def array_handler(multiprocessing_options: Any) -> Any:
    """A checkpoint handler for a tree of NumPy arrays."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _PatientHandler()), (np.number, ocp.type_handlers.ScalarHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=multiprocessing_options, type_handler_registry=registry
    )
