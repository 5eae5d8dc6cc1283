"""The config and its `data.*` and `train.*` keys, each with its type, range and default."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import (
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
from pydantic.dataclasses import dataclass

from mmcap.config.decoding import DecodeConfig
from mmcap.config.effects import key
from mmcap.config.models import ElliottConfig, ModelConfig, Share

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Bucket = tuple[PositiveInt, PositiveInt]  # items (objects and the whole image), words


@dataclass(frozen=True, config=STRICT)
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
    normalize: bool = True
    feature_length: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    object_threshold: NonNegativeFloat = 0.5
    max_objects: PositiveInt = 7
    object_order: Literal["score", "area", "position", "random", "file"] = "score"
    drop_source: Share = 0.0
    drop_image: Share = 0.0
    mask_source: Share = 0.0
    text_noise: Annotated[float, Field(ge=0, le=100)] = 0.0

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


@dataclass(frozen=True, config=STRICT)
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


@dataclass(frozen=True, config=STRICT)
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
