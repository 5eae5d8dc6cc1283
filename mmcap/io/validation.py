"""Checking parsed files and the public functions' arguments against their types."""

import inspect
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial, wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    validate_call,
)
from pydantic_core.core_schema import is_instance_schema

from mmcap.io import storage, urls
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike

T = TypeVar("T")
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Use = Literal["read", "write", "update"]
# A long list, of which only the first fault is wanted.
Many = Annotated[list[T], Field(fail_fast=True)]

# In every public function, a path of one of these names is a data set, a run or a study to read.
_READ = ("run", "runs", "model", "init", "source_run", "data", "against", "idf", "references")
# NumPy's numbers are as good as Python's, and 0, 1 and None serve as truth values.
_ACCEPTED: dict[type, Any] = {
    int: Integral,
    float: Real,
    bool: (Integral, np.bool_, NoneType),
    tuple: (tuple, list, np.ndarray),
}

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class InvalidKeyError(MmcapError):
    """A key has a wrong value. A caller that knows better where it was set can say so."""

    def __init__(self, origin: object, key: str, fault: str) -> None:
        super().__init__(f"{origin}: {fault}")
        self.key, self.fault = key, fault


def validate(schema: type[T], content: Any, origin: object, section: str = "") -> T:
    """Build a typed object, or name the first key that is wrong. Keys lie in `section`."""
    try:
        return _adapter(schema).validate_python(content)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        key = ".".join(filter(None, [section, *map(str, fault["loc"])]))
        if fault["type"] == "missing":
            raise MmcapError(f"{origin}: {key} is missing.") from error
        found = f"{key or 'the content'} is {reprlib.repr(fault['input'])}"
        raise InvalidKeyError(origin, key, f"{found}. {fault['msg']}.") from error


def validate_field(schema: Any, value: Any, name: str) -> Any:
    """Check one argument, and return it as a plain Python value."""
    if getattr(value, "shape", None) == ():  # a NumPy or JAX scalar
        value = value.item()
    try:
        return _adapter(schema).validate_python(value)
    except ValidationError as error:
        cause = error.errors(include_url=False)[0]["msg"]
        raise MmcapError(f"{name} is {reprlib.repr(value)}. {cause}.") from error


def _items(value: Any) -> Any:
    """An iterator would be used up by a check of its items, so it is checked as an empty list."""
    if isinstance(value, Iterable):
        return list(value) if isinstance(value, Collection) else []
    return value


def _for_pydantic(annotation: Any) -> Any:
    """The annotation with each class as an instance check.

    pydantic's own rules would take "3" for a number, and its strict ones would refuse NumPy's.
    """
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType, Annotated):
        choices = parts[:1] if kind is Annotated else parts
        return Union[tuple(map(_for_pydantic, choices))]  # noqa: UP007
    if kind in (Iterable, Sequence):
        return Annotated[Many[_for_pydantic(parts[0])], BeforeValidator(_items)]  # type: ignore[misc]
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return Any
    schema = is_instance_schema(_ACCEPTED.get(kind, kind), cls_repr=kind.__name__)
    return Annotated[Any, GetPydanticSchema(lambda *_: dict(schema))]


@cache
def _checker(function: Callable[..., Any]) -> Callable[..., None]:
    """A function that only validates the same arguments, since pydantic passes on copies of them.

    It is built at the first call, which keeps imports quick.
    """

    def check(*args: Any, **kwargs: Any) -> None: ...

    signature = inspect.signature(function)
    check.__signature__ = signature  # type: ignore[attr-defined]
    check.__annotations__ = {
        name: _for_pydantic(one.annotation) for name, one in signature.parameters.items()
    }
    return validate_call(check)


def check_arguments(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> inspect.BoundArguments:
    """Raise a TypeError that names an argument which the function's signature does not allow."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    try:
        _checker(function)(*args, **kwargs)
    except ValidationError as error:
        place = error.errors()[0]["loc"][0]
        name = place if isinstance(place, str) else list(signature.parameters)[place]
        expected = inspect.formatannotation(signature.parameters[name].annotation)
        expected = expected.replace("collections.abc.", "").replace(str(PathLike), "a path")
        found = reprlib.repr(bound.arguments[name])
        raise TypeError(f"{function.__name__}(): {name} must be {expected}, not {found}.") from None
    return bound


def _takes_path(annotation: Any) -> bool:
    return any(get_origin(part) is os.PathLike for part in get_args(annotation))


def _depth(name: str, annotation: Any, value: Any) -> int:
    """How deep paths lie in an argument. Below that are sentences, which may well be URLs."""
    if any(_takes_path(item) for part in get_args(annotation) for item in get_args(part)):
        return 2  # it takes lists of paths, perhaps in a mapping
    if name == "references" and not isinstance(value, Mapping):
        return 1  # a list of files, or else of lists of captions
    return 0


def _with_mirrors(value: Any, mirror: Callable[[Any], Any], depth: int) -> Any:
    """The value itself if it holds no URL, and otherwise a copy with a mirror in place of each."""
    if urls.is_url(value):
        return mirror(value)
    if depth == 0 or not isinstance(value, Mapping | list | tuple):
        return value
    old = list(value.values() if isinstance(value, Mapping) else value)
    new = [_with_mirrors(item, mirror, depth - 1) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, Mapping) else new


def _mirror(name: str, use: Use | None, stack: ExitStack, url: Any) -> Any:
    if use is None:
        raise MmcapError(
            f"{name} must be a local path, not {urls.spelled(url)}. Only a data set, a run, a "
            "study or an export can be a URL."
        )
    if use == "read":
        return storage.fetched(url)
    return stack.enter_context(storage.writing(url, whole=use == "write"))


def takes_urls(**uses: Use) -> Callable[[F], F]:
    """Declare more arguments that may be URLs. Put it below `checked`.

    One to "read" is downloaded first. One to "write" is uploaded whole when the function returns.
    One to "update" is uploaded after each `hosts.on_lead`.
    """

    def declare(function: F) -> F:
        function.url_arguments = uses  # type: ignore[attr-defined]
        return function

    return declare


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function or a method raise a TypeError that names any argument of the wrong type.

    A URL of a data set, a run or a study reaches the function as the path of a local mirror, and
    its errors name the URL again. A URL in place of any other path is refused.
    """
    uses: dict[str, Use] = dict.fromkeys(_READ, "read")
    uses |= getattr(function, "url_arguments", {})
    parameters = inspect.signature(function).parameters
    paths = {k: x.annotation for k, x in parameters.items() if _takes_path(x.annotation)}
    order = sorted(paths, key=lambda name: name in uses)  # refusals come before downloads

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = check_arguments(function, *args, **kwargs)
        given = bound.arguments
        try:
            with ExitStack() as stack:
                for name in filter(given.__contains__, order):
                    mirror = partial(_mirror, name, uses.get(name), stack)
                    depth = _depth(name, paths[name], given[name])
                    given[name] = _with_mirrors(given[name], mirror, depth)
                return function(*bound.args, **bound.kwargs)
        except MmcapError as error:
            error.args = (urls.named(error),)
            raise
        except OSError as error:
            if error.filename is not None:
                error.filename = urls.named(error.filename)
            raise

    return call
