"""`DecodeOptions` as a JAX pytree, whose leaves are the options that change no shape."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import jax
import numpy as np

from mmcap.config.decoding import DecodeOptions

__all__ = ["DecodeOptions"]

_TRACED = [one.name for one in fields(DecodeOptions) if one.metadata["traced"]]
_STATIC = [one.name for one in fields(DecodeOptions) if not one.metadata["traced"]]


def _flatten(options: DecodeOptions) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [getattr(options, name) for name in _TRACED]
    if type(options.seed) is int and options.seed >= 2**31:  # jit takes only 32 bits
        leaves[_TRACED.index("seed")] = np.uint32(options.seed % 2**32)
    return leaves, tuple(getattr(options, name) for name in _STATIC)


def _unflatten(static: tuple[Any, ...], leaves: Iterable[Any]) -> DecodeOptions:
    """JAX puts all kinds of objects in the leaves, so this must not run the options' checks."""
    options = object.__new__(DecodeOptions)
    vars(options).update(zip([*_STATIC, *_TRACED], [*static, *leaves], strict=True))
    return options


jax.tree_util.register_pytree_node(DecodeOptions, _flatten, _unflatten)
