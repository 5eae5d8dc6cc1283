"""The config: its `data.*`, `model.*` and `train.*` keys, each with its type, range and default."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic.dataclasses import dataclass as validated

from mmcap.config.decoding import DecodeConfig
from mmcap.config.effects import key
from mmcap.io import limits
from mmcap.io.errors import MmcapError, unknown

Share = Annotated[float, Field(ge=0, lt=1)]
_Width = Annotated[int, Field(ge=1, le=16_384)]
_Depth = Annotated[int, Field(ge=1, le=256)]
ENTRY_POINTS = "mmcap.models"


def _listed(given: Any) -> Any:
    """A list may be written as a,b on the command line."""
    return list(map(str.strip, given.split(","))) if isinstance(given, str) else given or ()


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


Adapted = Literal["query", "key", "value", "out", "gate", "up", "down", "connector"]


@dataclass(frozen=True)
class SmolVLMConfig(ModelConfig):
    """The keys of `SmolVLM`. Its published files give its sizes."""

    kind: str = "smolvlm"
    hidden: _Width = 576
    dropout: Share = 0.0
    tied: Literal[False] = False
    prompt: Annotated[str, Field(max_length=limits.CAPTION)] = "Give a short caption of the image."
    lora_rank: Annotated[int, Field(ge=0, le=1024)] = 8
    lora_alpha: PositiveFloat = 16.0
    lora_targets: Annotated[tuple[Adapted, ...], BeforeValidator(_listed)] = get_args(Adapted)[:-1]


T5Adapted = Literal["query", "key", "value", "out", "up", "down"]


@dataclass(frozen=True)
class T5Config(ModelConfig):
    """The keys of `T5`. Its published files give its sizes."""

    kind: str = "t5"
    hidden: _Width = 512
    dropout: Share = 0.0
    tied: Literal[True] = True
    pretrained: str = "google-t5/t5-small"
    image: bool = False
    objects: bool = False
    lora_rank: Annotated[int, Field(ge=0, le=1024)] = 8
    lora_alpha: PositiveFloat = 16.0
    lora_targets: Annotated[tuple[T5Adapted, ...], BeforeValidator(_listed)] = get_args(T5Adapted)


KINDS: dict[str, type[ModelConfig]] = {
    config.kind: config
    for config in (
        ElliottConfig,
        MatConfig,
        TranslatorConfig,
        TransformerConfig,
        SmolVLMConfig,
        T5Config,
    )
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


T = TypeVar("T")

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Normalize = Literal[True, False, "rms"]
Bucket = tuple[PositiveInt, PositiveInt]  # items (objects and the whole image), words


@validated(frozen=True, config=STRICT)
class DataConfig:
    target: str | None = None
    more_targets: tuple[str, ...] = ()
    source: str | None = None
    pairing: Literal["random", "aligned", "translations"] = "random"
    tokenizer: Literal["ptb", "unicode", "char", "none"] | None = None
    subwords: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    lowercase: bool = False
    min_count: PositiveInt = 3
    rare_words: Literal["drop", "unk"] = "drop"
    max_words: PositiveInt = 128
    normalize: Normalize = True
    feature_length: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    object_threshold: NonNegativeFloat = 0.5
    max_objects: PositiveInt = 7
    object_order: Literal["score", "area", "position", "random", "file"] = "score"
    drop_source: Share = 0.0
    drop_image: Share = 0.0
    mask_source: Share = 0.0
    text_noise: Annotated[float, Field(ge=0, le=100)] = 0.0
    allow_leaks: bool = False

    @field_validator("more_targets", mode="before")
    @classmethod
    def _codes(cls, given: Any) -> Any:
        codes = given.split(",") if isinstance(given, str) else given or ()
        return [str(code).strip().lower() for code in codes] if type(codes) is list else codes

    @field_validator("feature_length")
    @classmethod
    def _normalizes(cls, length: float | None, known: ValidationInfo) -> float | None:
        if length is not None and known.data.get("normalize") is False:
            raise ValueError("data.normalize is false, so the features keep their length. Use null")
        return length

    @field_validator("drop_image")
    @classmethod
    def _never_both(cls, share: float, known: ValidationInfo) -> float:
        if share + known.data.get("drop_source", 0) > 1:
            raise ValueError("no example loses both inputs, so the two shares cannot exceed 1")
        return share


@validated(frozen=True, config=STRICT)
class TrainConfig:
    batch_size: Annotated[int, Field(ge=1, le=100_000)] = 100
    accumulate: Annotated[int, Field(ge=1, le=10_000)] = 1
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = key(1e-3, in_step=False)
    warmup_steps: NonNegativeInt = key(0, in_step=False)
    decay: Literal["none", "linear", "cosine", "inverse_sqrt"] = key("none", in_step=False)
    halve_below: Share | None = key(None, in_step=False)
    precision: Literal["float32", "bfloat16", "default"] = "float32"
    clip_norm: PositiveFloat | None = None
    l2: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    label_smoothing: Share = 0.0
    scheduled_sampling: Annotated[float, Field(ge=0, le=1)] = 0.0
    scheduled_sampling_steps: Annotated[int, Field(ge=1, lt=2**31)] = 1
    average: Share | None = None
    freeze: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    self_critical: Annotated[int, Field(ge=2, le=10_000)] | None = None
    candidates: Literal["sampled", "beam"] = "sampled"
    reward_full_stop: bool = False
    max_epochs: PositiveInt = key(100, in_step=False, fixed_on_resume=False)
    select: str = key("bleu4", in_step=False)
    patience: PositiveInt = key(10, in_step=False, fixed_on_resume=False)
    validation_beam: Annotated[int, Field(ge=1, le=10_000)] = key(1, in_step=False)
    buckets: Annotated[tuple[Bucket, ...], Field(min_length=1)] | None = key(None, in_step=False)
    loader: Literal["tf.data", "plain"] = key(
        "tf.data", in_step=False, in_scores=False, fixed_on_resume=False
    )
    resident: bool | None = key(None, in_step=False, in_scores=False, fixed_on_resume=False)
    steps_per_dispatch: Annotated[int, Field(ge=1, le=10_000)] | None = key(
        None, in_step=False, in_scores=False, fixed_on_resume=False
    )
    checkpoint_minutes: PositiveFloat | None = key(
        10.0, in_step=False, in_scores=False, fixed_on_resume=False
    )
    log_every: PositiveInt = key(50, in_step=False, in_scores=False, fixed_on_resume=False)
    keep_epochs: PositiveInt = key(1, in_step=False, in_scores=False, fixed_on_resume=False)
    tensorboard: bool = key(False, in_step=False, in_scores=False, fixed_on_resume=False)

    @field_validator("buckets")
    @classmethod
    def _last_is_largest(cls, buckets: tuple[Bucket, ...] | None) -> tuple[Bucket, ...] | None:
        if buckets and buckets[-1] != tuple(map(max, zip(*buckets, strict=True))):
            raise ValueError("the last bucket must be the largest, in items and in words")
        return buckets


@validated(frozen=True, config=STRICT)
class Config:
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    source_model: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    model: InstanceOf[ModelConfig] = field(default_factory=ElliottConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)

    @property
    def language(self) -> str:
        """The target language, which is filled in from the data set when a run is made."""
        assert self.data.target is not None
        return self.data.target

    @property
    def targets(self) -> tuple[str, ...]:
        """Every language that the model writes."""
        return (self.language, *self.data.more_targets)

    @property
    def translates_into(self) -> str:
        """The first target language that is not the source's."""
        return next(lang for lang in self.targets if lang != self.data.source)

    @property
    def languages(self) -> tuple[str, ...]:
        """The first target language, and any other that the model reads."""
        return tuple(dict.fromkeys(filter(None, (self.data.target, self.data.source))))


def flatten(config: Any, effect: str | None = None) -> dict[str, Any]:
    """A config as dotted keys and their values: all of them, or those with an effect of `key`."""
    flat: dict[str, Any] = {}
    for one in fields(config):
        value = getattr(config, one.name)
        if is_dataclass(type(value)):
            flat |= {f"{one.name}.{name}": x for name, x in flatten(value, effect).items()}
        elif one.metadata.get(effect, True):
            flat[one.name] = value
    return flat


def for_step(section: T) -> T:
    """Reset the keys that the step does not read, so that runs which differ in them share it."""
    unread = [one for one in fields(section) if not one.metadata.get("in_step", True)]  # type: ignore[arg-type]
    return replace(section, **{one.name: one.default for one in unread})  # type: ignore[type-var]
