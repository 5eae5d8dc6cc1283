"""Every decoding option, declared once.

The config keys, the keyword arguments of the public functions, the command-line flags, the
signature of a score and `export.json` are all made from these fields.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields
from dataclasses import Field as DataclassField
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote

from pydantic import Field, NonNegativeInt, PositiveInt

from mmcap.config.effects import option
from mmcap.io.errors import MmcapError
from mmcap.io.validation import validate_field

F = TypeVar("F", bound=Callable[..., Any])

# The limits bound the memory of a search, and keep its arithmetic within float32.
_Count = Annotated[int, Field(ge=1, le=10_000)]
_Penalty = Annotated[float, Field(ge=0, le=9, allow_inf_nan=False)]
_Temperature = Annotated[float, Field(ge=1e-30, le=1e30, allow_inf_nan=False)]
_Strength = Annotated[float, Field(ge=0, le=100, allow_inf_nan=False)]
_Mass = Annotated[float, Field(ge=1e-30, le=1)]
_Text = Annotated[str, Field(min_length=1, max_length=1000)]
_MOST_GROUPS = 64  # each is compiled on its own
_MAX_LENGTH_HELP = "The most tokens in a caption, EOS included."
_MBR_TEMPERATURE = 0.5  # the best of 0.3, 0.5, 0.7 and 1 on Flickr8k's validation split


@dataclass(frozen=True)
class DecodeConfig:
    """The options that a config stores, as its `decode.*` keys."""

    beam: _Count = option(1, "search", "The beam width. 1 is greedy search.", fixed_on_resume=False)
    # None follows the training captions, and training fills it in.
    max_length: _Count | None = option(None, "search", _MAX_LENGTH_HELP)
    length_penalty: _Penalty = option(
        0.0, "search", "Rank captions by log-probability / length to this power.", traced=True
    )
    no_repeat: NonNegativeInt = option(0, "search", "Never repeat an n-gram of this many tokens.")
    batch_size: PositiveInt = option(
        512, "batch", "The most images to decode at once.", in_scores=False, fixed_on_resume=False
    )
    precision: Literal["float32", "bfloat16", "default"] = option(
        "float32", "search", "float32, bfloat16, or default to let a GPU or TPU round the matmuls."
    )
    _: KW_ONLY
    early_stopping: bool = option(
        False, "search", "With a length penalty, end a beam search sooner. Faster, but not exact."
    )


@dataclass(frozen=True)
class DecodeOptions(DecodeConfig):
    """How to decode. Setting `temperature`, `top_k`, `top_p`, `seed` or `mbr` turns on sampling.

    The options are a JAX pytree. When they are an argument of a jitted function, a new
    `temperature`, `length_penalty`, `top_p`, `diversity` or `seed` needs no new compilation.

    Attributes:
        beam: The beam width. 1 is greedy search.
        max_length: The most tokens in a caption, EOS included.
        length_penalty: Captions are ranked by log-probability / length ** length_penalty.
        no_repeat: No n-gram of this many tokens is repeated. 0 allows all repeats.
        batch_size: The most images that a command decodes at once. `decode` does not read it.
        precision: With "float32", no device rounds the operands of a matmul. With "bfloat16",
            the large matmuls do. "default" leaves that to JAX's own setting, under which a GPU uses
            TF32 and a TPU bfloat16.
        temperature: The logits are divided by it before sampling. The default is 1, or with `mbr`
            0.5.
        top_k: Sample from only this many of the likeliest tokens.
        seed: The seed of the samples.
        n_best: The number of hypotheses or samples to return for each image.
        attention: Whether to return the attention weights of the first hypothesis.
        mean_logprob: Whether a command adds each caption's mean log-probability per token.
        min_length: The fewest tokens in a caption, EOS aside.
        prefix: The text that every caption begins with.
        require: Words or phrases that every caption contains, with commas between them.
        forbid: Words or phrases that no caption contains, likewise.
        groups: For diverse beam search, the number of groups that the beam is divided into.
        diversity: What a group subtracts from a token's log-probability for each hypothesis of
            the earlier groups that took it at the same step. The default is 0.5.
        top_p: Sample from only the likeliest tokens whose probabilities add up to this.
        mbr: Draw this many samples, and return the one that agrees most with the others.
        shortlist: Choose only among this many of the first token ids, which in a vocabulary of
            words are the most frequent. This is faster, but it changes some captions.
        early_stopping: End a beam search once no hypothesis would win by ending at its next token.
            With a length penalty this is faster, but a longer and better caption can be missed.

    >>> DecodeOptions(beam=3).samples, DecodeOptions(top_k=5).samples
    (False, True)
    """

    max_length: _Count = option(30, "search", _MAX_LENGTH_HELP)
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
    min_length: NonNegativeInt = option(0, "search", "The fewest tokens in a caption, EOS aside.")
    prefix: _Text | None = option(None, "search", "Begin every caption with this text.")
    require: _Text | None = option(
        None, "search", "Words or phrases that must appear, with commas between them."
    )
    forbid: _Text | None = option(
        None, "search", "Words or phrases that must not appear, with commas between them."
    )
    groups: _Count = option(1, "search", "Divide the beam into this many groups, which differ.")
    diversity: _Strength | None = option(
        None, "search", "How strongly the groups avoid each other. Default: 0.5.", traced=True
    )
    top_p: _Mass | None = option(
        None, "sampling", "Sample from the likeliest tokens that add up to this.", traced=True
    )
    mbr: Annotated[int, Field(ge=2, le=1000)] | None = option(
        None, "sampling", "Draw this many samples, and take the one most like the others."
    )
    shortlist: Annotated[int, Field(ge=8)] | None = option(
        None, "search", "Write only this many of the most frequent words. Faster, but not exact."
    )

    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            if not (one.metadata["traced"] and _is_tracer(value)):
                name = f"{one.name} ({flag(one.name)})"
                object.__setattr__(self, one.name, validate_field(one.type, value, name))
        self._check_groups()
        if self.min_length >= self.max_length:
            raise MmcapError(
                f"min_length is {self.min_length:,}, so no caption can end within max_length, "
                f"{self.max_length:,}. Raise --max-length."
            )
        if self.shortlist is not None and self.has_wording:
            raise MmcapError(
                "--prefix, --require and --forbid need the whole vocabulary. Leave out --shortlist."
            )
        if self.mbr is not None and self.hypotheses > self.mbr:
            raise MmcapError(f"n_best is {self.n_best:,}, but mbr draws only {self.mbr:,} samples.")
        if self.samples:
            if self.beam != 1:
                raise MmcapError(
                    "sampling uses no beam. Leave out --beam, or the sampling options."
                )
            if self.early_stopping:
                raise MmcapError("sampling uses no beam. Leave out --early-stopping.")
            if self.require is not None:
                raise MmcapError(
                    "--require needs a search, since a sample cannot plan where its words fit. "
                    "Leave out the sampling options."
                )
            temperature = 1.0 if self.mbr is None else _MBR_TEMPERATURE
            for name, default in (("temperature", temperature), ("seed", 0)):
                if getattr(self, name) is None:
                    object.__setattr__(self, name, default)
        elif self.hypotheses > self.beam:
            raise MmcapError(
                f"n_best is {self.n_best:,}, but the beam holds only {self.beam:,}. Raise --beam."
            )

    def _check_groups(self) -> None:
        if self.groups == 1:
            if self.diversity is not None:
                raise MmcapError("--diversity acts between the groups of a beam. Pass --groups.")
            return
        if self.beam % self.groups or self.groups > _MOST_GROUPS:
            raise MmcapError(
                f"groups is {self.groups:,}, but it must divide the beam width, {self.beam:,}, and "
                f"be at most {_MOST_GROUPS}. Change --beam or --groups."
            )
        if self.require is not None:
            raise MmcapError("--groups and --require each divide the beam. Pass only one of them.")
        if self.diversity is None:
            object.__setattr__(self, "diversity", 0.5)

    @property
    def has_wording(self) -> bool:
        """Whether `prefix`, `require` or `forbid` is set, for which a search needs a vocabulary."""
        return (self.prefix, self.require, self.forbid) != (None, None, None)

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
        return "|".join(
            f"{name}:{quote(str(value), safe=',+')}"
            for name, value in values.items()
            if value is not None
        )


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
    stored = {name: value for name, value in asdict(config).items() if value is not None}
    if turns_on_sampling(given):
        stored |= {"beam": 1, "early_stopping": False}
    elif "n_best" in given:  # the beam widens to hold them
        stored["beam"] = max(
            config.beam, validate_field(_Count, given["n_best"], "n_best (--n-best)")
        )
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
    if kind is bool and not hasattr(DecodeConfig, declared.name):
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
