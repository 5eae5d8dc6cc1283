"""Writing a run's captions for a split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcap.base import hosts
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, check_output, read_aligned
from mmcap.data.batches import Columns
from mmcap.evaluation.controls import with_sources
from mmcap.inference.captions import Caption, caption_all, note_cut_off, search_for
from mmcap.inference.request import Request
from mmcap.ingest.results import write_results
from mmcap.runs.ensemble import Runs, open_runs
from mmcap.runs.tasks import task_for


def described(caption: Caption, columns: Columns, row: int) -> dict[str, Any]:
    """A caption as plain values, with whatever was asked for beside it."""
    result: dict[str, Any] = {"caption": caption.text}
    if caption.alternatives:
        result["n_best"] = [{"caption": text, "score": x} for text, x in caption.alternatives]
    if (attended := caption.attention) is not None and columns.sees:
        result |= {"attention": attended.items.tolist(), "objects": columns.describe_objects(row)}
    if attended is not None and "source" in columns.inputs:
        result |= {"source_attention": attended.source.tolist(), "source": attended.source_words}
    return result


def generate(
    run: Runs,
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    no_repeat: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    n_best: int | None = None,
    attention: bool = False,
    sources: PathLike | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Caption a split, returning `{"image_id", "caption"}` for each image in the source's order.

    `run` is a folder or a shipped name, or several for an ensemble. `out` takes the captions as
    COCO results JSON, or a line each if it ends in `.txt`. `lang` picks among the run's languages,
    and `without` ("image" or "source") withholds an input. `no_repeat` blocks repeated n-grams of
    that length. Any of `temperature`, `top_k` and `seed` samples in place of searching.

    `n_best` adds the best hypotheses, or that many samples, with their scores. `attention` adds
    each word's weights over the image's objects and, last, the whole image, and over any source
    words. `sources` is a text file with a new source sentence for each image.
    """
    if out is not None:
        check_output(Path(out), overwrite)
        if Path(out).suffix.lower() == ".txt" and (n_best or attention):
            raise MmcapError(
                "a .txt file holds captions only. Use .json for --n-best and --attention."
            )
    runs = open_runs(run)
    config, images = runs[0].config, runs[0].dataset(data).split(split)
    task = task_for(config, None, lang, without)
    if sources is not None:
        if task.source is None:
            raise MmcapError(
                f"{runs[0].path} reads no source sentence when it writes {task}. "
                "Leave out --sources."
            )
        lines = read_aligned(Path(sources), len(images), f"the {split} split")
        images = with_sources(images, task.source, [[line] for line in lines])
    search = search_for(
        config,
        {
            "beam": beam,
            "length_penalty": length_penalty,
            "no_repeat": no_repeat,
            "batch_size": batch_size,
        },
        {"temperature": temperature, "top_k": top_k, "seed": seed},
    )
    request = Request(replace(search, n_best=n_best, attention=attention), task.lang, without)
    members = [request.member(one.best(), images, config.seed) for one in runs]
    captions = caption_all(members, request.search)
    note_cut_off(captions, search.settings)
    results = [
        {"image_id": image, **described(caption, members[0].columns, row)}
        for row, (image, caption) in enumerate(zip(images.ids, captions, strict=True))
    ]
    if out is not None:
        hosts.on_lead(write_results, Path(out), results)
    return results
