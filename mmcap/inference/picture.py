"""A picture of a caption: for each word, the photograph with the box that it attended to most."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mmcap.io.writing import Snapshot, staged
from mmcap.vision.photos import Photo, load

_COLUMNS, _SIDE, _INCHES = 5, 320, 2.4
_WHOLE = {"box": [0, 0, 1, 1], "name": "whole image"}


def draw_attention(photo: Photo, result: dict[str, Any], out: Path, replacing: Snapshot) -> None:
    """`result` is what `describe` gives with attention."""
    picture, words = load(photo, _SIDE), result["words"]
    picture.thumbnail((_SIDE, _SIDE))
    (width, height), rows = picture.size, max(1, -(-len(words) // _COLUMNS))
    tall = _INCHES * min(1.5, height / width) + 0.55
    figure = Figure((_COLUMNS * _INCHES, rows * tall), layout="constrained")
    panels, items = (
        figure.subplots(rows, _COLUMNS, squeeze=False).ravel(),
        [*result["objects"], _WHOLE],
    )
    for panel in panels:
        panel.axis("off")
    for place, (panel, word) in enumerate(zip(panels, words, strict=False)):
        weights = result["attention"][place]
        item = items[int(np.argmax(weights))]
        x1, y1, x2, y2 = np.array(item["box"]) * ([width, height] * 2)
        light = np.full((height, width, 1), 0.35)
        light[round(y1) : round(y2), round(x1) : round(x2)] = 1
        panel.imshow(np.asarray(picture) / 255 * light, extent=(0, width, height, 0))
        panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="orange", lw=2))
        panel.set_title(word, fontweight="bold", parse_math=False)
        remark = f"{item.get('name') or 'object'}, {max(weights):.0%}"
        panel.text(
            0.5, -0.03, remark, ha="center", va="top", transform=panel.transAxes, parse_math=False
        )
    with staged(out, replacing=replacing) as new:
        figure.savefig(new, format="png", dpi=100)
