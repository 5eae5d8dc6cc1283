"""Describing a data set or a run."""

import os
from collections.abc import Container, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from mmcap.config.keys import DataConfig, flatten
from mmcap.data import statistics
from mmcap.data.store import MANIFEST, Store
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.runs.metadata import best_epoch
from mmcap.runs.run import Run, is_run, locate_run

if TYPE_CHECKING:
    from mmcap.inference.model import Model


@runtime_checkable
class AnyModel(Protocol):
    """Stands for `Model` in a signature, since importing that would load JAX."""

    def with_params(self, params: Any) -> Any: ...


def _describe_data(
    data: Store, vocabularies: Mapping[str, Container[str]] | None, against: PathLike | None
) -> dict[str, Any]:
    data.verify()
    splits = data.all_splits()
    sentences = {split.name: statistics.sentences_of(split) for split in splits}
    if vocabularies is None and "train" in sentences:
        counts = {lang: statistics.word_counts(sentences["train"], lang) for lang in data.languages}
        least = DataConfig().min_count
        vocabularies = {k: {w for w, n in own.items() if n >= least} for k, own in counts.items()}
    overlaps = statistics.overlaps(sentences)
    warnings = [
        "{} and {} share {images:,} images".format(*pair["splits"], **pair) for pair in overlaps
    ]
    warnings += statistics.copied_across_languages(sentences, data.languages)
    if against is not None:
        theirs = {s.name: statistics.sentences_of(s) for s in Store(against).all_splits()}
        warnings += statistics.leaks(sentences, theirs, data.languages, str(against))
    if data.origin.by_position:
        warnings.append("the features were joined to the images by position, not by id")
    if data.origin.from_text:
        warnings.append("the features were made from the captions, so scores on them are too high")
    if data.origin.ground_truth_boxes:
        warnings.append("the objects are ground truth, so scores that use them are oracle scores")
    return {
        "fingerprint": data.fingerprint,
        "origin": asdict(data.origin),
        "arrays": data.manifest["arrays"],
        "splits": {
            split.name: statistics.describe_split(split, sentences[split.name], vocabularies or {})
            for split in splits
        },
        "overlaps": overlaps,
        "warnings": warnings,
    }


def _describe_run(
    run: "Run | Model", checkpoint: str | int, data: PathLike | None, against: PathLike | None
) -> dict[str, Any]:
    # Imported here, so that looking at a data set does not wait for JAX.
    import jax

    from mmcap.inference.inputs import open_data
    from mmcap.inference.model import Model, load

    if isinstance(run, Run):  # loading the weights checks their checksums
        has_weights = run.packed or run.history()
        model, kept = Model.of_run(run, checkpoint if has_weights else None), run.kept_epochs()
    else:
        model, kept = load(run, checkpoint=checkpoint), []
    config, metadata = model.config, model.metadata
    vocabularies = dict.fromkeys((*config.targets, *config.languages), model.vocabulary)
    if model.source is not None:
        vocabularies[model.source.config.language] = model.source.vocabulary
    facts = {
        "config": flatten(config),
        "inputs": metadata.widths,
        **({"source_inputs": model.source.metadata.widths} if model.source else {}),
        "tasks": list(map(str, metadata.tasks)),
        "extractor": metadata.extractor,
        **({"base": metadata.base.name} if metadata.base else {}),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(model.weights)),
        "words": {lang: len(vocabulary.words) for lang, vocabulary in vocabularies.items()},
        "epochs": len(model.history),
        "best": best_epoch(model.history) if model.history else None,
        "kept_epochs": kept,
        "weights_from": model.weights_from,
    }
    warnings = []
    if isinstance(run, Run) and metadata.vocabulary_digest is None and not config.data.subwords:
        warnings.append("this run is too old to have a digest, so its vocabulary cannot be checked")
    if data is None and not metadata.data.path:  # as is usual for a run that was shared
        return {"run": facts, "warnings": warnings}
    try:
        dataset = open_data(model, data)
    except MmcapError as error:
        if data is not None:
            raise
        return {"run": facts, "warnings": [*warnings, str(error)]}
    described = _describe_data(dataset, vocabularies, against)
    return {"run": facts, **described, "warnings": [*warnings, *described["warnings"]]}


@checked
@takes_urls(path="read")
def inspect(
    path: PathLike | AnyModel,
    *,
    data: PathLike | None = None,
    against: PathLike | None = None,
    checkpoint: str | int = "best",
) -> dict[str, Any]:
    """Describe a data set, or a run and its data set, and check that no file has changed.

    Reading a run starts JAX. The command keeps it on the CPU, so that it can look at a run that
    is being trained. To do the same from Python, set `JAX_PLATFORMS=cpu`.

    Args:
        path: A data set, a run's folder, a shipped model's name or a `Model`.
        data: For a run, a data set other than the one that it was trained on.
        against: Another data set. Its held-out splits are searched for this one's training images
            and sentences.
        checkpoint: For a run, the weights to check: "best", "last" or an epoch.

    Returns:
        The facts, as a dict. Whatever could spoil a score is listed under "warnings".

    >>> inspect("data")["splits"]["val"]["images"]
    20
    """
    if not isinstance(path, str | os.PathLike):
        return _describe_run(cast("Model", path), checkpoint, data, against)
    if not (Path(path) / MANIFEST).exists() and is_run(found := locate_run(path)):
        return _describe_run(Run(found), checkpoint, data, against)
    if not (Path(path) / MANIFEST).exists():
        raise MmcapError(f"{path} is neither a data set nor a run. `mmcap prepare` makes one.")
    if data is not None:
        raise MmcapError(f"{path} is itself a data set. Leave out --data, or use --against.")
    return _describe_data(Store(path), None, against)
