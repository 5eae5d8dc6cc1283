"""Captioning files and folders of photographs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from mmcap.base import hosts
from mmcap.base.arguments import check_arguments, checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths
from mmcap.base.shards import Shard, own_shard
from mmcap.base.writing import Snapshot, check_output
from mmcap.inference.batch_job import BatchJob, Row, job_digest
from mmcap.inference.load import Model, load
from mmcap.ingest.results import check_results_path
from mmcap.runs.ensemble import RunNames
from mmcap.runs.run import Checkpoint
from mmcap.vision.photos import photo_names
from mmcap.vision.sentences import MATCH

_COLUMNS = ("image", "lang", "caption", "mean_logprob", "error")
_CHUNK = 256  # photographs; a kill loses at most this many


def _photo_names(photos: PathLike | Iterable[PathLike]) -> list[str]:
    """The photographs' paths as strings, so that a million of them take little memory."""
    names: list[str] = []
    for path in as_paths(photos):
        names += photo_names(path) if path.is_dir() else [str(path)]
    if not names:
        raise MmcapError("name at least one photograph.")
    return names


def _picture_paths(names: Sequence[str], folder: Path, overwrite: bool) -> dict[Path, Snapshot]:
    """NAME.attention.png for each photograph, numbered where they share a name."""
    seen: Counter[str] = Counter()
    paths = {}
    for stem in (Path(name).stem for name in names):
        seen[stem.casefold()] += 1
        number = seen[stem.casefold()]
        path = folder / f"{stem}.attention{f'-{number}' if number > 1 else ''}.png"
        paths[path] = check_output(path, overwrite)
    return paths


def _rows(model: Model, options: dict[str, Any], first: int, names: list[str]) -> list[Row]:
    with hosts.alone():
        results = model._describe_all(names, first, **options)
    return [{"image": name, **result} for name, result in zip(names, results, strict=True)]


def _job(out: Path, shard: Shard, overwrite: bool, options: dict[str, Any]) -> BatchJob:
    check_results_path(out, bool(options.get("n_best") or options.get("attention")))
    if not isinstance(options.get("source"), str | None):
        raise MmcapError("with --out, the source must be one sentence for all the photographs.")
    if jax.process_count() > 1:
        out = out.with_suffix(f".{shard}{out.suffix}")
    return BatchJob(out, _COLUMNS + ((MATCH,) if options.get("match") else ()), overwrite)


@checked
def caption(
    photos: PathLike | Iterable[PathLike],
    *,
    model: RunNames = "captioner",
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    pictures: PathLike | None = None,
    out: PathLike | None = None,
    shard: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """Caption photographs.

    Args:
        photos: A photograph or a folder, or a list of them.
        model: A shipped model's name or a run's folder. A list of them is an ensemble.
        backbone: A folder with the backbone's weights, as in `load`.
        detector: A folder with the detector's weights, or its name if the run records none.
        pictures: A folder for pictures that show the box which each word attended to most.
        out: A .jsonl or .csv file. Rows are written as they are done, and the same call resumes an
            unfinished file. In a distributed job, each host adds its shard to the name.
        shard: "K/N", to caption only part K of N, with K from 1 to N.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace existing pictures, or an `out` written with other inputs.
        options: `lang`, `source`, `match` and the decoding options, as in `Model.describe`.

    Returns:
        A dict for each photograph, with "image", "lang" and "caption". For a photograph that
        cannot be read, it has "error" in place of "caption". With `out`, the numbers of its "rows"
        and of those that "failed" instead.

    >>> caption("photo.jpg")[0]["caption"]  # doctest: +SKIP
    'A small dog is jumping over a hurdle.'
    """
    check_arguments(Model.describe, None, [], **options)
    own, names = own_shard(shard), _photo_names(photos)
    if out is not None and pictures:
        raise MmcapError("--pictures is for a few photographs. Leave out --out.")
    if out is None and jax.process_count() > 1:
        raise MmcapError("each host captions its own photographs. Name a file with --out.")
    rows = own.rows(len(names))
    names = names[rows.start : rows.stop]
    job = None if out is None else _job(Path(out), own, overwrite, options)
    drawn = _picture_paths(names, Path(pictures), overwrite) if pictures else {}
    loaded = load(model, backbone=backbone, detector=detector, checkpoint=checkpoint)
    if job is not None:
        digest = job_digest(loaded._trained, options, names)
        work = partial(_rows, loaded, options | {"mean_logprob": True})
        return job.run(digest, names, lambda done, some: work(rows.start + done, some), _CHUNK)
    if pictures:
        options["attention"] = True
    results = _rows(loaded, options, rows.start, names)
    for (path, before), result in zip(drawn.items(), results, strict=False):
        if "caption" in result:
            from mmcap.inference.picture import draw_attention  # matplotlib takes a second to load

            draw_attention(Path(result["image"]), result, path, before)
            result["picture"] = str(path)
    return results
