"""Captioning files and folders of photographs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, as_paths, check_output
from mmcap.inference.load import load
from mmcap.runs.ensemble import Runs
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


def caption(
    photos: PathLike | Iterable[PathLike],
    *,
    model: Runs = "captioner",
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    pictures: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Caption photographs and folders of them, giving `{"image", "lang", "caption"}` for each.

    One that cannot be read has an `error` in place of a `caption`. `pictures` is a folder that
    gets, for each photograph, a picture of the box that each word attended to. `model`, `backbone`
    and `detector` are the arguments of `load`, and the `options` those of its `describe`.
    """
    paths = [
        one for path in as_paths(photos) for one in (photos_in(path) if path.is_dir() else [path])
    ]
    if not paths:
        raise MmcapError("name at least one photograph.")
    drawn = _picture_paths(paths, Path(pictures), overwrite) if pictures else []
    options |= {"attention": True} if pictures else {}
    results = load(model, backbone=backbone, detector=detector).describe(paths, **options)
    for photo, path, result in zip(paths, drawn, results, strict=False):
        if "caption" in result:
            from mmcap.inference.picture import draw_attention  # matplotlib takes a second to load

            draw_attention(photo, result, path)
            result["picture"] = str(path)
    return [{"image": str(path), **result} for path, result in zip(paths, results, strict=True)]
