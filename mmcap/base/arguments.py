"""Checking the arguments of public functions against their annotations."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

# NumPy's numbers are as good as Python's, and 0, 1 and None serve as truth values.
_ACCEPTED: dict[type, Any] = {int: Integral, float: Real, bool: (Integral, np.bool_, NoneType)}


def _fits(value: Any, annotation: Any) -> bool:
    """Whether the value has the annotated type. An iterator is not consumed to find out."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    kind = origin or annotation
    if kind is Any or not isinstance(kind, type):
        return True
    if kind in _ACCEPTED:
        return isinstance(value, _ACCEPTED[kind])
    if kind is tuple:
        return isinstance(value, Collection) and not isinstance(value, str)
    if kind not in (Iterable, Sequence):
        return isinstance(value, kind)
    if isinstance(value, Collection):
        return all(_fits(item, parts[0]) for item in value)
    return isinstance(value, Iterable)


def _describe(annotation: Any) -> str:
    text = inspect.formatannotation(annotation)
    return text.replace("collections.abc.", "").replace("str | os.PathLike[str]", "a path")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function raise a TypeError that names any argument of the wrong type."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        for name, value in given.items():
            annotation = signature.parameters[name].annotation
            if annotation is not signature.empty and not _fits(value, annotation):
                raise TypeError(
                    f"{function.__name__}(): {name} must be {_describe(annotation)}, "
                    f"not {reprlib.repr(value)}."
                )
        return function(*args, **kwargs)

    return call
