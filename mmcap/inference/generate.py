"""Writing a run's captions for a split."""

from pathlib import Path
from typing import Any

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, read_aligned
from mmcap.base.writing import check_output
from mmcap.config.decoding import takes_decode_options
from mmcap.inference.captions import caption_all, described, note_cut_off
from mmcap.inference.request import Request
from mmcap.ingest.results import check_results_path, write_results
from mmcap.runs.ensemble import RunNames, open_runs
from mmcap.runs.run import Checkpoint


@checked
@takes_decode_options()
def generate(
    run: RunNames,
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    sources: PathLike | None = None,
    encoding: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Caption a split with a run.

    Args:
        run: A run's folder or a shipped model's name. A list of them is an ensemble.
        split: The split's name.
        out: A file to write: COCO results JSON, or by its suffix JSON Lines, CSV, TSV or text.
        data: A data set other than the one that the run was trained on.
        lang: The language to write, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        sources: A text file with a new source sentence for each image.
        encoding: The encoding of the text file, if it is not Unicode.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out`.
        options: `beam` and the later arguments, as in `DecodeOptions`. None means the run's own.

    Returns:
        A dict for each image, in the split's order, with its "image_id" and "caption". `n_best`
        and `attention` add further keys.

    >>> results = generate("run", "test", beam=3)
    >>> len(results), sorted(results[0])
    (21, ['caption', 'image_id'])
    """
    if out is not None:
        before = check_output(Path(out), overwrite)
        check_results_path(Path(out), bool(options.get("n_best") or options.get("attention")))
    runs = open_runs(run)
    images, source = runs[0].dataset(data).split(split), runs[0].config.data.source
    if sources is not None and source is not None:
        lines = read_aligned(Path(sources), len(images), f"the {split} split", encoding)
        images = images.with_captions(source, [[line] for line in lines])
    request = Request.resolve(
        [one.load(checkpoint) for one in runs], images, lang, without, options
    )
    if sources is not None and request.task.source is None:
        raise MmcapError(
            f"{runs[0].path} reads no source sentence when it writes {request.task}. "
            "Leave out --sources."
        )
    members = request.members(images)
    captions = caption_all(members, request.options)
    note_cut_off(captions, request.options)
    results = [
        {"image_id": image, **described(caption, members[0].inputs, row)}
        for row, (image, caption) in enumerate(zip(images.ids, captions, strict=True))
    ]
    if out is not None:
        hosts.on_lead(write_results, Path(out), results, before)
    return results
