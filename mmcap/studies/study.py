"""A study's YAML file, and the grid of runs that it describes."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import field, fields, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, StringConstraints
from pydantic.dataclasses import dataclass

from mmcap.config.keys import STRICT, Config, flatten
from mmcap.config.loading import dotted, load_config, locate, read_yaml
from mmcap.data.store import Store
from mmcap.inference.inputs import feature_widths
from mmcap.io.errors import MmcapError, unknown
from mmcap.io.validation import validate
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import choose
from mmcap.models.base import declared_inputs
from mmcap.studies.summary import Scoring, direction
from mmcap.training.task_data import resolve, source_config

# Names become folders and table cells, so they can be neither paths nor formulas.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*$")]
Keys = dict[str, Any]
Sweep = dict[str, list[Any]]  # the values to try for each config key

VOCABULARY_KEYS = tuple(
    f"data.{name}"
    for name in ("tokenizer", "subwords", "lowercase", "min_count", "rare_words", "more_targets")
)
_MOST_CANDIDATES = 1000  # of one system
_SAFE_NAME = re.compile(r"[\w.,=+-]{1,120}", re.ASCII)


@dataclass(frozen=True, config=STRICT)
class SystemConfig:
    config: str
    overrides: Keys = field(default_factory=dict)
    sweep: Keys = field(default_factory=dict)


@dataclass(frozen=True, config=STRICT)
class Published:
    """A paper's figures, to print beside the study's."""

    source: str
    scores: dict[Name, dict[Name, dict[str, float]]]  # by group, system and metric


@dataclass(frozen=True, config=STRICT, kw_only=True)
class Study(Scoring):
    systems: Annotated[dict[Name, SystemConfig], Field(min_length=1)]
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = field(
        default_factory=lambda: [0, 1, 2]
    )
    groups: Annotated[dict[Name, Keys], Field(min_length=1)] = field(
        default_factory=lambda: {"all": {}}
    )
    overrides: Keys = field(default_factory=dict)
    sweep: Keys = field(default_factory=dict)
    select: str | None = None  # the metric that chooses among candidates; by default the first
    if_installed: list[str] = field(default_factory=list)  # metrics to add if they can be scored
    published: Published | None = None


def settings_text(settings: Keys) -> str:
    """Swept keys and their values, in a form that does not depend on the order of the study."""
    pairs = (f"{key}={settings[key]}".replace(" ", "") for key in sorted(settings))
    return ",".join(pairs)


def _label(settings: Keys) -> str:
    """The part of a folder's name that tells a candidate from the others of its system."""
    if not settings:
        return ""
    text = settings_text(settings)
    if not _SAFE_NAME.fullmatch(text):
        text = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()[:12]
    return f"@{text}"


def _for_training(settings: Keys) -> Keys:
    """Candidates that differ only in decoding share their runs."""
    return {key: value for key, value in settings.items() if not key.startswith("decode.")}


class Cell(NamedTuple):
    """One seed of one candidate. A system without a sweep has a single candidate."""

    group: str
    system: str
    settings: Keys  # the candidate's values of the swept keys
    config: Config
    trained: Config  # `config` without the swept `decode.*` keys
    source: Config | None

    @property
    def candidate(self) -> str:
        return f"{self.group}-{self.system}{_label(self.settings)}"

    @property
    def runs(self) -> str:
        """What the names of the candidate's runs begin with."""
        return f"{self.group}-{self.system}{_label(_for_training(self.settings))}"

    @property
    def name(self) -> str:
        return f"{self.candidate}-seed{self.config.seed}"

    @property
    def run_name(self) -> str:
        return f"{self.runs}-seed{self.config.seed}"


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
    for group, systems in (study.published.scores if study.published else {}).items():
        if group not in study.groups:
            raise MmcapError(f"{path}: {unknown('group in `published`', group, study.groups)}")
        for name, scores in systems.items():
            if name not in study.systems:
                raise MmcapError(f"{path}: {unknown('system in `published`', name, study.systems)}")
            choose(list(scores), MODEL_METRICS)
    metrics = choose(study.metrics, MODEL_METRICS)
    choose([study.control_metric], MODEL_METRICS)
    if not metrics:
        raise MmcapError("the study names no metric. Give it `metrics: [bleu4, cider]`.")
    return replace(study, metrics=metrics, if_installed=choose(study.if_installed))


def _sweep_of(owner: Study | SystemConfig) -> Sweep:
    sweep = dotted(owner.sweep)
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise MmcapError(f"the sweep needs a list of values for {key}, as in `{key}: [1, 2]`.")
        if key in dotted(owner.overrides):
            raise MmcapError(f"{key} is in both `overrides` and `sweep`. Remove one of them.")
    return sweep


def _merge(study: Study, group: Keys, system: SystemConfig, overrides: Keys) -> tuple[Keys, Sweep]:
    """The fixed keys and the swept ones. The last level that names a key decides which it is."""
    fixed: Keys = {}
    swept: Sweep = {}
    for keys, sweep in (
        (dotted(study.overrides), _sweep_of(study)),
        (dotted(group), {}),
        (dotted(system.overrides), _sweep_of(system)),
        (overrides, {}),
    ):
        fixed = {key: value for key, value in fixed.items() if key not in sweep} | keys
        swept = {key: values for key, values in swept.items() if key not in keys} | sweep
    if "seed" in fixed or "seed" in swept:
        raise MmcapError("a study sets each run's seed. Choose its seeds with --seeds.")
    if "data.target" in swept:
        raise MmcapError(
            "scores in different languages cannot be compared, so data.target cannot be swept. "
            "Give each language a group."
        )
    if (count := math.prod(map(len, swept.values()))) > _MOST_CANDIDATES:
        raise MmcapError(
            f"the sweep has {count:,} combinations of values, and the limit is "
            f"{_MOST_CANDIDATES:,}. List fewer."
        )
    return fixed, swept


def _cell(group: str, system: str, path: Path, fixed: Keys, values: Keys, data: Store) -> Cell:
    keys = fixed | _for_training(values)
    config = trained = resolve(load_config(path, keys), [data])
    if _for_training(values).keys() != values.keys():
        config = replace(trained, decode=load_config(path, fixed | values).decode)
    source = source_config(trained, keys, [data]) if trained.source_model else None
    for model in filter(None, (trained, source)):
        feature_widths(declared_inputs(model), data.arrays)
    # The validated values name the candidate, so that 1e-3 and 0.001 are the same one.
    settings = {key: flatten(config)[key] for key in values}
    return Cell(group, system, settings, config, trained, source)


def grid(study: Study, folder: Path, overrides: Keys, data: Store) -> list[Cell]:
    """Every run, seed by seed. All configs are checked here, before the first one trains."""
    cells = []
    for seed, group, name in product(study.seeds, study.groups, study.systems):
        system = study.systems[name]
        fixed, swept = _merge(study, study.groups[group], system, overrides)
        path = locate(system.config, folder)
        for values in product(*swept.values()):
            chosen = dict(zip(swept, values, strict=True))
            cells.append(_cell(group, name, path, fixed | {"seed": seed}, chosen, data))
    names: set[str] = set()
    for cell in cells:
        if cell.name.lower() in names:
            raise MmcapError(
                f"two runs of the study have the same name, {cell.name}. Make seeds, names and "
                "swept values distinct."
            )
        names.add(cell.name.lower())
    return cells


def sweep_metric(study: Study, swept: Sequence[Cell]) -> str:
    """The metric that chooses. Its scores must be comparable among a system's candidates."""
    names = choose([study.select] if study.select else study.metrics, MODEL_METRICS)
    if not names or direction(names[0]) is None:
        raise MmcapError("the sweep needs a metric to choose by. Give the study `select: cider`.")
    if names[0] == "perplexity":
        first: dict[tuple[str, str, str], object] = {}
        for cell in swept:
            keys = flatten(cell.config)
            for key in VOCABULARY_KEYS:
                if first.setdefault((cell.group, cell.system, key), keys[key]) != keys[key]:
                    raise MmcapError(
                        f"{key} changes the vocabulary, so perplexity cannot choose among its "
                        "values. Give the study `select: cider`."
                    )
    return names[0]
