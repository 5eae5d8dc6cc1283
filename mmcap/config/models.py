"""The `model.*` keys of each kind of model, and the table of kinds."""

from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from mmcap.base.errors import MmcapError, unknown

Share = Annotated[float, Field(ge=0, lt=1)]
_Width = Annotated[int, Field(ge=1, le=16_384)]
_Depth = Annotated[int, Field(ge=1, le=256)]
ENTRY_POINTS = "mmcap.models"


@dataclass(frozen=True)
class ModelConfig:
    """The keys that every model has. A subclass gives `kind` a default, and adds its own keys.

    Every key except `kind` is passed to the module's field of the same name.
    """

    kind: str = ""
    hidden: _Width = 256
    dropout: Share = 0.5
    tied: bool = False


@dataclass(frozen=True)
class ElliottConfig(ModelConfig):
    """The keys of `Elliott`."""

    kind: str = "elliott"
    image: Literal["none", "first", "every"] = "first"
    cell: Literal["lstm", "gru"] = "lstm"
    layers: _Depth = 1


@dataclass(frozen=True)
class MatConfig(ModelConfig):
    """The keys of `Mat`."""

    kind: str = "mat"
    hidden: _Width = 512
    objects: bool = True
    attention: bool = True
    shared_lstm: bool = False


@dataclass(frozen=True)
class TranslatorConfig(ModelConfig):
    """The keys of `Translator`."""

    kind: str = "translator"
    dropout: Share = 0.3
    tied: bool = True
    heads: Annotated[PositiveInt, Field(validate_default=True)] = 4
    layers: _Depth = 2
    words: bool = True
    objects: bool = True
    image: bool = True
    remembered: NonNegativeInt = field(default=0, kw_only=True)

    @field_validator("heads")
    @classmethod
    def _divides(cls, heads: int, known: ValidationInfo) -> int:
        hidden = known.data.get("hidden", 2 * heads)
        if hidden % 2 or hidden % heads:
            raise ValueError(f"model.hidden ({hidden}) must be even, and a multiple of model.heads")
        return heads


@dataclass(frozen=True)
class TransformerConfig(TranslatorConfig):
    """The keys of `Transformer`."""

    kind: str = "transformer"
    layers: _Depth = 4
    feed_forward: Annotated[int, Field(ge=1, le=65_536)] | None = None


KINDS: dict[str, type[ModelConfig]] = {
    config.kind: config
    for config in (ElliottConfig, MatConfig, TranslatorConfig, TransformerConfig)
}


def config_class(kind: str, origin: object) -> type[ModelConfig]:
    """Look up a kind. Only a package that the user has installed can be imported for it."""
    if kind not in KINDS:
        for plugin in entry_points(group=ENTRY_POINTS, name=kind):
            plugin.load()
    if kind not in KINDS:
        raise MmcapError(
            f"{origin}: {unknown('model.kind', kind, KINDS)} If a plugin defines it, pass "
            "--plugin FILE before the command, or import the plugin in Python."
        )
    return KINDS[kind]
