"""Captioning files and folders of photographs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths, check_output
from mmcap.inference.load import load
from mmcap.runs.ensemble import RunNames
from mmcap.runs.run import Checkpoint
from mmcap.vision.photos import photos_in


def _picture_paths(photos: Sequence[Path], folder: Path, overwrite: bool) -> list[Path]:
    """NAME.attention.png, numbered where photographs share a name."""
    seen: Counter[str] = Counter()
    paths = []
    for photo in photos:
        seen[photo.stem.casefold()] += 1
        number = seen[photo.stem.casefold()]
        paths.append(folder / f"{photo.stem}.attention{f'-{number}' if number > 1 else ''}.png")
        check_output(paths[-1], overwrite)
    return paths


@checked
def caption(
    photos: PathLike | Iterable[PathLike],
    *,
    model: RunNames = "captioner",
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    pictures: PathLike | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Caption photographs.

    Args:
        photos: A photograph or a folder, or a list of them.
        model: A shipped model's name or a run's folder. A list of them is an ensemble.
        backbone: A folder with the backbone's weights, as in `load`.
        detector: A folder with the detector's weights, as in `load`.
        pictures: A folder for pictures that show the box which each word attended to most.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether those pictures may exist.
        options: `lang`, `source` and the decoding options, as in `Model.caption`.

    Returns:
        A dict for each photograph, with "image", "lang" and "caption". For a photograph that
        cannot be read, it has "error" in place of "caption".

    >>> caption("photo.jpg")[0]["caption"]  # doctest: +SKIP
    'A small dog is jumping over a hurdle.'
    """
    paths = [
        one for path in as_paths(photos) for one in (photos_in(path) if path.is_dir() else [path])
    ]
    if not paths:
        raise MmcapError("name at least one photograph.")
    drawn = _picture_paths(paths, Path(pictures), overwrite) if pictures else []
    options |= {"attention": True} if pictures else {}
    results = load(model, backbone=backbone, detector=detector, checkpoint=checkpoint).describe(
        paths, **options
    )
    for photo, path, result in zip(paths, drawn, results, strict=False):
        if "caption" in result:
            from mmcap.inference.picture import draw_attention  # matplotlib takes a second to load

            draw_attention(photo, result, path)
            result["picture"] = str(path)
    return [{"image": str(path), **result} for path, result in zip(paths, results, strict=True)]
