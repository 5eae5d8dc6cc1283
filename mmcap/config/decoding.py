"""Every decoding option, declared once.

The config keys, the keyword arguments of the public functions, the command-line flags, the
signature of a score and `export.json` are all made from these fields.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field as DataclassField
from dataclasses import asdict, dataclass, fields
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import Field, NonNegativeInt, PositiveInt

from mmcap.base.errors import MmcapError
from mmcap.base.schema import validate_field
from mmcap.config.effects import option

F = TypeVar("F", bound=Callable[..., Any])

# The limits bound the memory of a search, and keep its arithmetic within float32.
_Count = Annotated[int, Field(ge=1, le=10_000)]
_Penalty = Annotated[float, Field(ge=0, le=9, allow_inf_nan=False)]
_Temperature = Annotated[float, Field(ge=1e-30, le=1e30, allow_inf_nan=False)]


@dataclass(frozen=True)
class DecodeConfig:
    """The options that a config stores, as its `decode.*` keys."""

    beam: _Count = option(1, "search", "The beam width. 1 is greedy search.", fixed_on_resume=False)
    max_length: _Count = option(30, "search", "The most tokens in a caption, EOS included.")
    length_penalty: _Penalty = option(
        0.0, "search", "Rank captions by log-probability / length to this power.", traced=True
    )
    no_repeat: NonNegativeInt = option(0, "search", "Never repeat an n-gram of this many tokens.")
    batch_size: PositiveInt = option(
        512, "batch", "The most images to decode at once.", in_scores=False, fixed_on_resume=False
    )
    precision: Literal["float32", "default"] = option(
        "float32", "search", "float32, or default to let a GPU or TPU round the matmuls."
    )


@dataclass(frozen=True)
class DecodeOptions(DecodeConfig):
    """How to decode. Setting `temperature`, `top_k` or `seed` samples instead of searching.

    The options are a JAX pytree. When they are an argument of a jitted function, a new
    `temperature`, `length_penalty` or `seed` needs no new compilation.

    Attributes:
        beam: The beam width. 1 is greedy search.
        max_length: The most tokens in a caption, EOS included.
        length_penalty: Captions are ranked by log-probability / length ** length_penalty.
        no_repeat: No n-gram of this many tokens is repeated. 0 allows all repeats.
        batch_size: The most images that a command decodes at once. `decode` does not read it.
        precision: With "float32", no device rounds the operands of a matmul. "default" leaves
            that to JAX's own setting, under which a GPU uses TF32 and a TPU bfloat16.
        temperature: The logits are divided by it before sampling.
        top_k: Sample from only this many of the likeliest tokens.
        seed: The seed of the samples.
        n_best: The number of hypotheses or samples to return for each image.
        attention: Whether to return the attention weights of the first hypothesis.
        mean_logprob: Whether a command adds each caption's mean log-probability per token.

    >>> DecodeOptions(beam=3).samples, DecodeOptions(top_k=5).samples
    (False, True)
    """

    temperature: _Temperature | None = option(
        None, "sampling", "Sample at this temperature instead of searching.", traced=True
    )
    top_k: PositiveInt | None = option(
        None, "sampling", "Sample from only this many of the likeliest tokens."
    )
    seed: NonNegativeInt | None = option(
        None, "sampling", "Sample with this seed. Default: 0.", traced=True
    )
    n_best: _Count | None = option(
        None, "output", "Also give this many hypotheses or samples, with their scores."
    )
    attention: bool = option(False, "output", "Also give each word's attention weights.")
    mean_logprob: bool = option(
        False, "output", "Also give each caption's mean log-probability per token."
    )

    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            if not (one.metadata["traced"] and _is_tracer(value)):
                name = f"{one.name} ({flag(one.name)})"
                object.__setattr__(self, one.name, validate_field(one.type, value, name))
        if self.samples:
            if self.beam != 1:
                raise MmcapError(
                    "sampling uses no beam. Leave out --beam, or the sampling options."
                )
            for name, default in (("temperature", 1.0), ("seed", 0)):
                if getattr(self, name) is None:
                    object.__setattr__(self, name, default)
        elif self.hypotheses > self.beam:
            raise MmcapError(
                f"n_best is {self.n_best:,}, but the beam holds only {self.beam:,}. Raise --beam."
            )

    @property
    def samples(self) -> bool:
        """Whether captions are sampled, and not searched for."""
        return turns_on_sampling(vars(self))

    @property
    def hypotheses(self) -> int:
        """The number of captions that are returned for each image."""
        return self.n_best or 1

    @property
    def signature(self) -> str:
        """The options that a score depends on, as they stand in its signature."""
        if self.samples:
            names = [one.name for one in option_fields(only="sampling")]
        else:
            names = ["beam", "length_penalty"]
        names.append("max_length")
        for one in option_fields(only="search"):
            if (
                one.name not in ("beam", "length_penalty")
                and getattr(self, one.name) != one.default
            ):
                names.append(one.name)
        values = {name: getattr(self, name) for name in names}
        if not self.samples:
            values["length_penalty"] = f"{self.length_penalty:g}"
        return "|".join(f"{name}:{value}" for name, value in values.items() if value is not None)


def _is_tracer(value: Any) -> bool:
    """JAX is not imported here, since the command line reads this module at its start."""
    return hasattr(value, "to_concrete_value")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_fields(leave_out: Iterable[str] = (), only: str | None = None) -> list[DataclassField]:
    """The options, without the named options and groups, or only those of one group."""
    return [
        one
        for one in fields(DecodeOptions)
        if not {one.name, one.metadata["group"]} & set(leave_out)
        and only in (None, one.metadata["group"])
    ]


def turns_on_sampling(given: Mapping[str, Any]) -> bool:
    return any(given.get(one.name) is not None for one in option_fields(only="sampling"))


def resolve_options(config: DecodeConfig, given: Mapping[str, Any]) -> DecodeOptions:
    """A run's decoding settings, overridden by the given options that are not None."""
    given = {name: value for name, value in given.items() if value is not None}
    stored = asdict(config)
    if turns_on_sampling(given):
        stored["beam"] = 1
    return DecodeOptions(**stored | given)


def _plain_type(annotation: Any) -> Any:
    """The int in `Annotated[int, ...] | None`, or the str of a `Literal` of strings."""
    while get_origin(annotation) is not None:
        if get_origin(annotation) is Literal:
            return type(get_args(annotation)[0])
        annotation = next(part for part in get_args(annotation) if part is not NoneType)
    return annotation


def as_parameter(declared: DataclassField) -> inspect.Parameter:
    """An option as a keyword argument, whose default leaves the choice to the run."""
    kind, keyword = _plain_type(declared.type), inspect.Parameter.KEYWORD_ONLY
    if kind is bool:
        return inspect.Parameter(declared.name, keyword, default=False, annotation=bool)
    return inspect.Parameter(declared.name, keyword, default=None, annotation=kind | None)


def spell_out(function: F, parameters: Iterable[inspect.Parameter]) -> F:
    """Put these parameters in the place of `**options` in a function's signature."""
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
    function.__signature__ = signature.replace(parameters=[*own, *parameters])  # type: ignore[attr-defined]
    return function


def takes_decode_options(*leave_out: str) -> Callable[[F], F]:
    """Declare that a function's `**options` are the decoding options, except those named."""
    return lambda function: spell_out(function, map(as_parameter, option_fields(leave_out)))
