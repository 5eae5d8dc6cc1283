"""The edge of the public functions: checking their arguments, and resolving URLs to paths."""

import inspect
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np

from mmcap.base import mirror, urls
from mmcap.base.errors import MmcapError

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Use = Literal["read", "write", "update"]

# In every public function, a path of one of these names is a data set, a run or a study to read.
_READ = ("run", "runs", "model", "init", "source_run", "data", "against", "idf")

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


def _takes_path(annotation: Any) -> bool:
    return any(get_origin(part) is os.PathLike for part in get_args(annotation))


def _takes_paths(annotation: Any) -> bool:
    """Whether it takes a list of paths. A list of sentences may well hold a URL."""
    lists = (part for part in get_args(annotation) if get_origin(part) in (Iterable, Sequence))
    return any(_takes_path(get_args(part)[0]) for part in lists)


def _maps_to_paths(annotation: Any) -> bool:
    mappings = (part for part in get_args(annotation) if get_origin(part) is Mapping)
    return any(_takes_path(get_args(part)[1]) for part in mappings)


def _resolve(value: Any, name: str, annotation: Any, use: Use | None, stack: ExitStack) -> Any:
    """The argument, with a local mirror in place of each URL."""
    if isinstance(value, Mapping):
        if not _maps_to_paths(annotation):
            return value
        return {key: _resolve(own, name, annotation, use, stack) for key, own in value.items()}
    if not isinstance(value, str | os.PathLike):
        if isinstance(value, Iterable) and _takes_paths(annotation):
            return [_resolve(item, name, None, use, stack) for item in value]
        return value
    if not urls.is_url(value):
        return value
    if use is None:
        raise MmcapError(
            f"{name} must be a local path, not {urls.spelled(value)}. Only a data set, a run or a "
            "study can be a URL."
        )
    if use == "read":
        return mirror.fetched(value)
    return stack.enter_context(mirror.writing(value, whole=use == "write"))


def _bind(
    caller: str, signature: inspect.Signature, args: Any, kwargs: Any
) -> inspect.BoundArguments:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{caller}() {error}") from None
    for name, value in bound.arguments.items():
        annotation = signature.parameters[name].annotation
        if annotation is not signature.empty and not _fits(value, annotation):
            raise TypeError(
                f"{caller}(): {name} must be {_describe(annotation)}, not {reprlib.repr(value)}."
            )
    return bound


def check_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Raise the TypeError that a `checked` function would raise, without calling it."""
    _bind(function.__name__, inspect.signature(function), args, kwargs)


def takes_urls(**uses: Use) -> Callable[[F], F]:
    """Declare more arguments that may be URLs. Put it below `checked`.

    One to "read" is downloaded first. One to "write" is uploaded whole when the function returns.
    One to "update" is uploaded after each `hosts.on_lead`.
    """

    def declare(function: F) -> F:
        function.url_arguments = uses  # type: ignore[attr-defined]
        return function

    return declare


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function raise a TypeError that names any argument of the wrong type.

    A URL of a data set, a run or a study reaches the function as the path of a local mirror, and
    its errors name the URL again. A URL in place of any other path is refused.
    """
    signature = inspect.signature(function)
    uses: dict[str, Use] = dict.fromkeys(_READ, "read")
    uses |= getattr(function, "url_arguments", {})
    paths = {k: x.annotation for k, x in signature.parameters.items() if _takes_path(x.annotation)}
    order = sorted(paths, key=lambda name: name in uses)  # refusals come before downloads

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = _bind(function.__name__, signature, args, kwargs)
        given = bound.arguments
        try:
            with ExitStack() as stack:
                for name in filter(given.__contains__, order):
                    given[name] = _resolve(given[name], name, paths[name], uses.get(name), stack)
                return function(*bound.args, **bound.kwargs)
        except MmcapError as error:
            error.args = (urls.named(error),)
            raise

    return call
