"""A study's YAML file, and the grid of runs that it describes."""

from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, StringConstraints
from pydantic.dataclasses import dataclass

from mmcap.base.errors import MmcapError, unknown
from mmcap.base.schema import validate
from mmcap.base.yaml_files import read_yaml
from mmcap.config.keys import STRICT, Config
from mmcap.config.loading import dotted, load_config, locate
from mmcap.data.store import Dataset
from mmcap.evaluation.controls import Controls
from mmcap.models.registry import declared_inputs
from mmcap.runs.feature_checks import feature_widths
from mmcap.training.languages import resolve, source_config

# Names become folders and table cells, so they can be neither paths nor formulas.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*$")]
Keys = dict[str, Any]


@dataclass(frozen=True, config=STRICT)
class System:
    config: str
    overrides: Keys = field(default_factory=dict)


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

    def control(self, name: str) -> tuple[str, Controls]:
        """A control's title, and what it does."""
        shuffle = name.removeprefix("masked").lstrip("+") or None
        mask = self.mask_source if name.startswith("masked") else None
        parts = []
        if mask:
            parts.append(f"{mask:.0%} masked")
        if shuffle:
            parts.append(f"shuffled {shuffle}")
        return f"{self.control_metric} ({', '.join(parts)})", Controls(shuffle, mask)


@dataclass(frozen=True, config=STRICT, kw_only=True)
class Study(Scoring):
    systems: Annotated[dict[Name, System], Field(min_length=1)]
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(
        default_factory=lambda: [0, 1, 2]
    )
    groups: Annotated[dict[Name, Keys], Field(min_length=1)] = field(
        default_factory=lambda: {"all": {}}
    )
    overrides: Keys = field(default_factory=dict)


class Cell(NamedTuple):
    """One run of the grid."""

    group: str
    system: str
    config: Config
    source: Config | None

    @property
    def name(self) -> str:
        return f"{self.group}-{self.system}-seed{self.config.seed}"


def load_study(path: Path, replacements: Keys) -> Study:
    content, valid = read_yaml(path), [key.name for key in fields(Study)]
    for key in content:
        if key not in valid:
            raise MmcapError(f"{path}: {unknown('study key', str(key), valid)}")
    if isinstance(systems := content.get("systems"), dict):
        content["systems"] = {
            name: {"config": system} if isinstance(system, str) else system
            for name, system in systems.items()
        }
    study = validate(Study, content | replacements, path)
    for baseline in study.baselines:
        if baseline not in study.systems:
            raise MmcapError(f"{path}: {unknown('baseline', baseline, study.systems)}")
    return study


def grid(study: Study, folder: Path, overrides: Keys, data: Dataset) -> list[Cell]:
    """Every run, seed by seed. All configs are checked here, before the first one trains."""
    cells = []
    for seed in study.seeds:
        for group, settings in study.groups.items():
            for name, system in study.systems.items():
                keys = (
                    dotted(study.overrides)
                    | dotted(settings)
                    | dotted(system.overrides)
                    | overrides
                )
                if "seed" in keys:
                    raise MmcapError("a study sets each run's seed. Choose its seeds with --seeds.")
                config = resolve(
                    load_config(locate(system.config, folder), keys | {"seed": seed}), [data]
                )
                source = source_config(config, keys, [data]) if config.source_model else None
                for model in filter(None, (config, source)):
                    feature_widths(declared_inputs(model), data.arrays)
                cells.append(Cell(group, name, config, source))
    if len({cell.name.lower() for cell in cells}) < len(cells):
        raise MmcapError("two runs of the study have the same name. Make seeds and names distinct.")
    return cells
