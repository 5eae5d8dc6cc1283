"""The precision of matmuls, as `train.precision` and `decode.precision` name it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax


def matmul_precision(name: str) -> AbstractContextManager[Any]:
    """A context in which no device rounds float32 operands, unless `name` is "default".

    Left to JAX, a GPU rounds them to TF32 and a TPU to bfloat16. Under "bfloat16", the large
    matmuls round their operands themselves (see `matmul`), and the others stay float32. The
    context does not depend on the device, since an export is lowered for several at once.
    """
    if name == "default":
        return nullcontext()
    return jax.default_matmul_precision("float32")
