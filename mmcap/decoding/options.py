"""`DecodeOptions` as a JAX pytree, whose leaves are the options that change no shape."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import jax

from mmcap.config.decoding import DecodeOptions

__all__ = ["DecodeOptions"]

_TRACED = [one.name for one in fields(DecodeOptions) if one.metadata["traced"]]
_STATIC = [one.name for one in fields(DecodeOptions) if not one.metadata["traced"]]


def _flatten(options: DecodeOptions) -> tuple[list[Any], tuple[Any, ...]]:
    leaves = [getattr(options, name) for name in _TRACED]
    return leaves, tuple(getattr(options, name) for name in _STATIC)


def _unflatten(static: tuple[Any, ...], leaves: Iterable[Any]) -> DecodeOptions:
    """JAX puts all kinds of objects in the leaves, so this must not run the options' checks."""
    options = object.__new__(DecodeOptions)
    vars(options).update(zip([*_STATIC, *_TRACED], [*static, *leaves], strict=True))
    return options


jax.tree_util.register_pytree_node(DecodeOptions, _flatten, _unflatten)
