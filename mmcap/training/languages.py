"""Filling in a config's languages from the data sets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmcap.base.errors import MmcapError, unknown
from mmcap.config.keys import Config
from mmcap.config.loading import load_config
from mmcap.data.languages import choose_language
from mmcap.data.store import Store
from mmcap.metrics.registry import METRICS
from mmcap.models.registry import declared_inputs


def resolve(config: Config, sets: Sequence[Store]) -> Config:
    """Fill in the languages: the one given, else the only one, else English."""
    if config.train.select not in (selectable := [*METRICS, "perplexity"]):
        raise unknown("train.select", config.train.select, selectable)
    known, inputs = sorted({lang for x in sets for lang in x.languages}), declared_inputs(config)
    target, source = choose_language("data.target", config.data.target, known), None
    asked = dict.fromkeys(config.data.more_targets)
    more = tuple(
        choose_language("data.more_targets", lang, known) for lang in asked if lang != target
    )
    if more and "language" not in inputs:
        raise MmcapError("this model writes one language. Use a translator for data.more_targets.")
    if inputs & {"source", "source_vector"}:
        # A model that also sees the image can write its source language from that.
        writes_it = more and inputs & {"image", "objects"}
        choices = [lang for lang in known if writes_it or lang not in (target, *more)]
        if config.data.source in {target, *more} - {*choices}:
            raise MmcapError(
                f"data.source and data.target are both {config.data.source!r}. Change one."
            )
        source = choose_language("data.source", config.data.source, choices)
    data = replace(config.data, target=target, more_targets=more, source=source)
    return replace(config, data=data)


def source_config(config: Config, overrides: dict[str, Any], sets: Sequence[Store]) -> Config:
    """The config of a transfer model's source model: same overrides and seed, other language."""
    assert config.source_model is not None
    shared = {key: value for key, value in overrides.items() if key != "source_model"}
    own = {"seed": config.seed, "data.target": config.data.source, "data.source": None}
    source = load_config(config.source_model, shared | own)
    if declared_inputs(source) & {"source", "source_vector"}:
        raise MmcapError(
            f"source_model {config.source_model} has a source model. Name one without."
        )
    return resolve(source, sets)
