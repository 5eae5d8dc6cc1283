"""The table from a config's `model.kind` to its module. Only this file depends on the kind."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mmcap.base.errors import MmcapError, some
from mmcap.config.keys import Config
from mmcap.config.models import KINDS, ModelConfig
from mmcap.models.base import Captioner, Params

M = TypeVar("M", bound=type[Captioner])

_MODULES: dict[str, type[Captioner]] = {}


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
    if kind in _MODULES and _full_name(_MODULES[kind]) != _full_name(module):
        raise MmcapError(
            f"the model kind {kind!r} is taken by {_full_name(_MODULES[kind])}. Give "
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
        KINDS[config_class.kind], _MODULES[config_class.kind] = config_class, module
        return module

    return decorate


def build_model(config: Config, vocabulary_size: int) -> Captioner:
    module = _MODULES[config.model.kind]
    own = {one.name for one in fields(module)}
    values = {
        x.name: getattr(config.model, x.name) for x in fields(config.model) if x.name != "kind"
    }
    if "language_count" in own:
        values["language_count"] = 1 + len(config.data.more_targets)
    if "source_vector" in own:
        values["source_vector"] = bool(config.source_model)
    elif config.source_model:
        raise MmcapError(
            f"a model of kind {config.model.kind} takes no source sentence from a source model. "
            "Remove the key source_model."
        )
    return module(vocabulary_size=vocabulary_size, **values)


def declared_inputs(config: Config) -> frozenset[str]:
    """What the config's model reads, which does not depend on its vocabulary."""
    return build_model(config, vocabulary_size=1).reads


def initial_params(model: Captioner, widths: Mapping[str, int], key: jax.Array) -> Params:
    """Initialise a model whose inputs have these widths."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    batch = {"tokens": tokens, "source": tokens, "language": tokens[0], "object_count": tokens[0]}
    for name in widths.keys() & {"image", "source_vector"}:
        batch[name] = jnp.zeros((1, widths[name]))
    if "objects" in widths:
        batch["objects"] = jnp.zeros((1, 1, widths["objects"]))
    return model.init({"params": key}, batch)["params"]
