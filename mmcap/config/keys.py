"""Every config key, with its type, range and default."""

from dataclasses import asdict, field, fields, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic.dataclasses import dataclass

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Share = Annotated[float, Field(ge=0, lt=1)]
Bucket = tuple[PositiveInt, PositiveInt]  # items (objects and the whole image), words


@dataclass(frozen=True, config=STRICT)
class DataConfig:
    target: str | None = None
    more_targets: tuple[str, ...] = ()
    source: str | None = None
    pairing: Literal["random", "aligned", "translations"] = "random"
    subwords: PositiveInt | None = None
    lowercase: bool = False
    min_count: PositiveInt = 3
    rare_words: Literal["drop", "unk"] = "drop"
    max_words: PositiveInt = 128
    normalize: bool = True
    object_threshold: NonNegativeFloat = 0.5
    max_objects: PositiveInt = 7
    object_order: Literal["score", "area", "position", "random", "file"] = "score"
    drop_source: Share = 0.0
    drop_image: Share = 0.0
    mask_source: Share = 0.0

    @field_validator("more_targets", mode="before")
    @classmethod
    def _codes(cls, given: Any) -> Any:
        codes = given.split(",") if isinstance(given, str) else given or ()
        return [str(code).strip().lower() for code in codes] if type(codes) is list else codes

    @field_validator("drop_image")
    @classmethod
    def _never_both(cls, share: float, known: ValidationInfo) -> float:
        if share + known.data.get("drop_source", 0) > 1:
            raise ValueError("no example loses both inputs, so the two shares cannot exceed 1")
        return share


@dataclass(frozen=True, config=STRICT)
class ElliottConfig:
    kind: Literal["elliott"] = "elliott"
    hidden: PositiveInt = 256
    dropout: Share = 0.5
    tied: bool = False
    image: Literal["none", "first", "every"] = "first"
    cell: Literal["lstm", "gru"] = "lstm"
    layers: PositiveInt = 1


@dataclass(frozen=True, config=STRICT)
class MatConfig:
    kind: Literal["mat"] = "mat"
    hidden: PositiveInt = 512
    dropout: Share = 0.5
    tied: bool = False
    objects: bool = True
    attention: bool = True
    shared_lstm: bool = False


@dataclass(frozen=True, config=STRICT)
class TranslatorConfig:
    kind: Literal["translator"] = "translator"
    heads: PositiveInt = 4
    hidden: Annotated[PositiveInt, Field(validate_default=True)] = 256
    dropout: Share = 0.3
    tied: bool = True
    layers: PositiveInt = 2
    words: bool = True
    objects: bool = True
    image: bool = True

    @field_validator("hidden")
    @classmethod
    def _divides(cls, hidden: int, known: ValidationInfo) -> int:
        if hidden % 2 or hidden % known.data.get("heads", 1):
            raise ValueError("it must be even, and a multiple of model.heads")
        return hidden


ModelConfig = ElliottConfig | MatConfig | TranslatorConfig
Selectable = Literal[
    "bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider", "spice",
    "chrf", "sacrebleu", "moses_bleu", "perplexity",
]  # fmt: skip


@dataclass(frozen=True, config=STRICT)
class TrainConfig:
    batch_size: PositiveInt = 100
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear", "cosine", "inverse_sqrt"] = "none"
    halve_below: Share | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    clip_norm: PositiveFloat | None = None
    l2: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    label_smoothing: Share = 0.0
    average: Share | None = None
    self_critical: Annotated[int, Field(ge=2)] | None = None
    candidates: Literal["sampled", "beam"] = "sampled"
    reward_full_stop: bool = False
    max_epochs: PositiveInt = 100
    select: Selectable = "bleu4"
    patience: PositiveInt = 10
    validation_beam: PositiveInt = 1
    buckets: Annotated[tuple[Bucket, ...], Field(min_length=1)] | None = None
    loader: Literal["tf.data", "plain"] = "tf.data"
    tensorboard: bool = False

    @field_validator("buckets")
    @classmethod
    def _last_is_largest(cls, buckets: tuple[Bucket, ...] | None) -> tuple[Bucket, ...] | None:
        if buckets and buckets[-1] != tuple(map(max, zip(*buckets, strict=True))):
            raise ValueError("the last bucket must be the largest, in items and in words")
        return buckets


@dataclass(frozen=True, config=STRICT)
class DecodeConfig:
    beam: PositiveInt = 1
    max_length: PositiveInt = 30
    length_penalty: NonNegativeFloat = 0.0
    no_repeat: NonNegativeInt = 0
    batch_size: PositiveInt = 512


@dataclass(frozen=True, config=STRICT)
class Sampling:
    """Options of a command, which no config holds."""

    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    seed: NonNegativeInt = 0


@dataclass(frozen=True, config=STRICT)
class Config:
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    source_model: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    model: Annotated[ModelConfig, Field(discriminator="kind")] = field(
        default_factory=ElliottConfig
    )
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


def flatten(config: Config) -> dict[str, Any]:
    """The config as dotted keys and their values."""
    flat = {}
    for section in fields(config):
        value: Any = getattr(config, section.name)
        if is_dataclass(type(value)):
            flat.update({f"{section.name}.{key}": item for key, item in asdict(value).items()})
        else:
            flat[section.name] = value
    return flat
