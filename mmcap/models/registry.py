"""Registering a model under a `model.kind`, and what the commands ask about a registered one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import jax
from flax.traverse_util import flatten_dict

from mmcap.config.keys import KINDS, ModelConfig
from mmcap.io.errors import MmcapError, some
from mmcap.models.base import MODULES, Captioner, initial_params

M = TypeVar("M", bound=type[Captioner])

# The fields that `build_model` and Flax fill in, which are no `model.*` keys.
_DERIVED = {"vocabulary_size", "special", "language_count", "source_vector", "parent", "name"}
_PUBLISHED = {"sizes", "vocabulary", "prompts"}  # and those that a pretrained model's base gives


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _check(config_class: type[ModelConfig], module: Any) -> None:
    if not (isinstance(module, type) and issubclass(module, Captioner)):
        raise TypeError(f"only a subclass of Captioner can be registered, not {module!r}.")
    kind = config_class.kind
    if config_class().kind != kind or "__dataclass_fields__" not in vars(config_class):
        raise TypeError(f"{config_class.__name__} must be a dataclass with a field `kind: str`.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", kind):
        raise MmcapError(
            f"give {config_class.__name__}.kind a default in lower-case letters, digits and _."
        )
    # The same class may come again, as when a notebook's cell is run twice.
    if kind in MODULES and _full_name(MODULES[kind]) != _full_name(module):
        raise MmcapError(
            f"the model kind {kind!r} is taken by {_full_name(MODULES[kind])}. Give "
            f"{module.__name__} a config class with a `kind` of its own."
        )
    own = {one.name for one in fields(module)}
    if lacking := [one.name for one in fields(config_class) if one.name not in {"kind", *own}]:
        raise MmcapError(f"{module.__name__} needs a field for the config keys {some(lacking)}.")


def register(config_class: type[ModelConfig]) -> Callable[[M], M]:
    """Return a class decorator that makes a module available as `model.kind`.

    Args:
        config_class: A frozen dataclass that extends `ModelConfig` or one of its subclasses. The
            default of its `kind` names the model, and its other fields become `model.*` keys.

    >>> from dataclasses import dataclass
    >>> from mmcap import models
    >>> @dataclass(frozen=True)
    ... class HalfMatConfig(models.MatConfig):
    ...     kind: str = "half_mat"
    >>> @models.register(HalfMatConfig)
    ... class HalfMat(models.Mat):
    ...     def readout(self, d, context):
    ...         return super().readout(d, context / 2)
    """
    if not (isinstance(config_class, type) and issubclass(config_class, ModelConfig)):
        raise TypeError(f"register() takes a subclass of ModelConfig, not {config_class!r}.")

    def decorate(module: M) -> M:
        _check(config_class, module)
        module.config_class = config_class
        KINDS[config_class.kind], MODULES[config_class.kind] = config_class, module
        return module

    return decorate


def is_plugin(module: Captioner) -> bool:
    return not type(module).__module__.startswith("mmcap.")


def config_of(module: Captioner) -> ModelConfig:
    """The `model.*` keys from which `build_model` makes this module again."""
    name, config_class = type(module).__name__, module.config_class
    if type(module) is Captioner or "config_class" not in vars(type(module)):
        raise MmcapError(
            f"{name} is not registered, so a run could not name it. Decorate its class with "
            "@mmcap.models.register(YourConfig)."
        )
    keys = {one.name for one in fields(config_class)} - {"kind"}
    known = {*keys, *_DERIVED, "bfloat16", *(_PUBLISHED if "lora_rank" in keys else ())}
    others = [one for one in fields(module) if one.name not in known]
    if lost := [one.name for one in others if getattr(module, one.name) != one.default]:
        raise MmcapError(
            f"a run could not store the {some(lost)} of this {name}. Give "
            f"{config_class.__name__} a field of the same name."
        )
    return config_class(**{key: getattr(module, key) for key in keys})


def named_axes(module: Captioner, widths: Mapping[str, int]) -> dict[str, dict[int, str]]:
    """The axes that run over the "tokens" or the "languages", by the path of their parameter.

    They are the axes that grow by one when the model gets one more token or language.
    """

    def shapes(**changes: Any) -> dict[str, Any]:
        initialise = partial(initial_params, module.clone(**changes), widths)
        return flatten_dict(jax.eval_shape(initialise, jax.random.key(0)), sep="/")

    before, found = shapes(), dict[str, dict[int, str]]()
    for name, field in (("tokens", "vocabulary_size"), ("languages", "language_count")):
        if field not in {one.name for one in fields(module)}:
            continue
        count = getattr(module, field)
        after = shapes(**{field: count + 1})
        for path in before.keys() & after.keys():
            for axis, sizes in enumerate(zip(before[path].shape, after[path].shape, strict=True)):
                if sizes == (count, count + 1):
                    found.setdefault(path, {})[axis] = name
    return found
