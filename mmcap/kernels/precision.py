"""The precision of matmuls, as the config keys name it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from mmcap.base import devices


def matmul_precision(name: str) -> AbstractContextManager[Any]:
    """A context for tracing, in which float32 operands are not rounded, unless `name` allows it.

    An accelerator rounds them by default: a GPU to TF32 and a TPU to bfloat16.
    """
    if name == "float32":
        return jax.default_matmul_precision(None if devices.on_cpu() else "float32")
    return nullcontext()
