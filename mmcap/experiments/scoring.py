"""The settings of scoring that studies, comparisons and reports share."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from mmcap.config.keys import STRICT


@dataclass(frozen=True, config=STRICT)
class Scoring:
    """How runs are scored and compared."""

    baselines: list[str] = field(default_factory=list)
    split: str = "test"
    metrics: list[str] = field(default_factory=lambda: ["bleu4", "cider", "perplexity"])
    controls: list[Literal["image", "source", "masked", "masked+image"]] = field(
        default_factory=list
    )
    control_metric: str = "cider"
    mask_source: Annotated[float, Field(gt=0, le=1)] = 0.5
    tokenizer: Literal["ptb", "unicode", "char", "none"] | None = None
    intervals: bool = False

    def control(self, name: str) -> tuple[str | None, float | None]:
        """The input that a control shuffles, and the share of source words that it masks."""
        shuffle = name.removeprefix("masked").lstrip("+") or None
        return shuffle, self.mask_source if name.startswith("masked") else None

    def control_title(self, name: str) -> str:
        shuffle, mask = self.control(name)
        parts = []
        if mask:
            parts.append(f"{mask:.0%} masked")
        if shuffle:
            parts.append(f"shuffled {shuffle}")
        return f"{self.control_metric} ({', '.join(parts)})"
