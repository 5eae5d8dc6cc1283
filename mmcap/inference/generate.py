"""Writing a run's captions for a split."""

from pathlib import Path
from typing import Any

from mmcap import hosts
from mmcap.console import note
from mmcap.errors import MmcapError
from mmcap.evaluation.captions import caption_all, decode_settings
from mmcap.evaluation.inputs import columns_for, with_sources
from mmcap.evaluation.results import write_results
from mmcap.files import PathLike, check_output, read_aligned
from mmcap.runs.run import Run


def generate(
    run: PathLike,
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    batch_size: int | None = None,
    n_best: int | None = None,
    attention: bool = False,
    sources: PathLike | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Caption a split, returning `{"image_id", "caption"}` for each image in the source's order.

    `out` takes them as COCO results JSON, or a line each if it ends in `.txt`. `n_best` adds the
    best hypotheses with their scores. `attention` adds each word's weights over the image's
    objects and, last, the whole image. `sources` is a text file with a new source sentence for
    each image.
    """
    if out is not None:
        check_output(Path(out), overwrite)
        if Path(out).suffix.lower() == ".txt" and (n_best or attention):
            raise MmcapError(
                "a .txt file holds captions only. Use .json for --n-best and --attention."
            )
    opened = Run(run)
    images = opened.dataset(data).split(split)
    if sources is not None:
        lines = read_aligned(Path(sources), len(images), f"the {split} split")
        images = with_sources(opened, images, [[line] for line in lines])
    settings = decode_settings(
        opened.config, beam=beam, length_penalty=length_penalty, batch_size=batch_size
    )
    columns = columns_for(opened, images)
    captions = caption_all(opened.best(), columns, settings, n_best, attention)
    results: list[dict[str, Any]] = []
    for row, caption in enumerate(captions):
        results.append({"image_id": images.ids[row], "caption": caption.text})
        if n_best:
            results[-1]["n_best"] = [
                {"caption": text, "score": score} for text, score in caption.alternatives
            ]
        if caption.attention is not None:
            results[-1] |= {
                "attention": caption.attention.tolist(),
                "objects": columns.describe_objects(row),
            }
    if cut := sum(not caption.ended for caption in captions):
        note(f"{cut:,} of {len(captions):,} captions were cut off at {settings.max_length} words")
    if out is not None:
        hosts.on_lead(write_results, Path(out), results)
    return results
