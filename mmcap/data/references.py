"""The reference captions of a split."""

from collections.abc import Iterable, Sequence

from mmcap.data.names import ImageId


class References(list[list[str]]):
    """A list with each image's reference captions, which also knows their `ids` and `lang`."""

    def __init__(self, captions: Iterable[list[str]], ids: Sequence[ImageId], lang: str) -> None:
        super().__init__(captions)
        self.ids, self.lang = list(ids), lang
