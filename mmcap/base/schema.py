"""Checking parsed JSON or YAML against a type."""

import reprlib
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from mmcap.base.errors import MmcapError

T = TypeVar("T")
# A long list, of which only the first fault is wanted.
Many = Annotated[list[T], Field(fail_fast=True)]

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
