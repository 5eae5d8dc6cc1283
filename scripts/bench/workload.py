"""Generated captions and features, from which a model learns to write in a few hundred steps.

Each image shows one of a few scenes. A scene has a sentence, with three synonyms for each word, and
its captions break off near that sentence's length. A tenth of the words follow Zipf's law instead.
A model that translates reads the same words backwards, with up to two more or fewer.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import lognorm

import mmcap
from bench.works import Model
from mmcap.io.writing import write_text
from mmcap.text.vocabulary import SPECIALS

_SCENES = 16
# A log-normal fit to the words a caption in Multi30K task 1 German. COCO's mean is the same.
_LENGTHS = lognorm(0.34, scale=np.exp(2.30))
# The share of Flickr8k's images in which DETR finds no object, one object, and so on up to seven
_OBJECTS = (0.01, 0.15, 0.17, 0.13, 0.09, 0.06, 0.05, 0.34)
_SYNONYMS = (0.55, 0.3, 0.15)


def _captions(model: Model, scenes: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    typical = _LENGTHS.ppf((np.arange(_SCENES) + 0.5) / _SCENES).round().astype(int)
    lengths = typical[scenes] + random.binomial(4, 0.5, len(scenes)) - 2
    scene, place = np.repeat(scenes, lengths), np.concatenate([np.arange(n) for n in lengths])
    slots = _SCENES * lengths.max()
    words = random.permutation(slots * 3).reshape(_SCENES, -1, 3)[
        scene, place, random.choice(3, len(place), p=_SYNONYMS)
    ]
    zipf = 1 / np.arange(1, model.vocabulary - len(SPECIALS) + 1)
    noise = random.random(len(words)) < 0.1
    words[noise] = random.choice(len(zipf), noise.sum(), p=zipf / zipf.sum())
    return np.split(words, np.cumsum(lengths)[:-1])


def write(
    folder: Path, model: Model, sizes: dict[str, int], references: int = 1, dtype: type = np.float32
) -> None:
    """Write captions in Multi30K's layout, any features, and uneven numbers of objects."""
    random, count = np.random.default_rng(0), sum(sizes.values())
    scenes, names = random.integers(_SCENES, size=count), [f"{n}.jpg" for n in range(count)]
    bounds = np.cumsum([0, *sizes.values()])
    for number in range(1, references + 1):
        captions = _captions(model, scenes, random)
        # The first captions list the vocabulary, so that the output layer has its full size.
        if number == 1:
            words = np.arange(model.vocabulary - len(SPECIALS))
            listing = np.array_split(words, min(len(words) // 10, sizes["train"]))
            captions[: len(listing)] = listing
        sentences = {"en": captions}
        if not model.features:
            sources = [
                np.resize(x[::-1], max(1, len(x) + random.integers(-2, 3))) for x in captions
            ]
            sentences = {"en": sources, "de": captions}
        for split, start, stop in zip(sizes, bounds, bounds[1:], strict=False):
            write_text(folder / f"task1/image_splits/{split}.txt", "\n".join(names[start:stop]))
            for lang, own in sentences.items():
                texts = (" ".join(f"w{word}" for word in words) for words in own[start:stop])
                write_text(folder / f"task1/raw/{split}.{number}.{lang}", "\n".join(texts))
    if model.features:
        write_text(folder / "images.txt", "\n".join(names))
        _write_features(folder, model, scenes, random, dtype)


def _write_features(
    folder: Path, model: Model, scenes: np.ndarray, random: np.random.Generator, dtype: type
) -> None:
    looks = random.standard_normal((_SCENES, model.features), np.float32)

    def vectors(name: str, shown: np.ndarray) -> np.ndarray:
        array = np.lib.format.open_memmap(folder / name, "w+", dtype, (len(shown), model.features))
        for start in range(0, len(shown), 1000):
            own = looks[shown[start : start + 1000]]
            array[start : start + 1000] = own + random.random(own.shape, np.float32) - 0.5
        return array

    vectors("features.npy", scenes)
    if model.objects:
        counts = random.choice(len(_OBJECTS), len(scenes), p=_OBJECTS)
        images = np.repeat(np.arange(len(scenes)), counts)
        features, names = (
            vectors("scratch.npy", scenes[images]),
            np.char.add(images.astype(str), ".jpg"),
        )
        np.savez(folder / "objects.npz", image_id=names, features=features)
        (folder / "scratch.npy").unlink()


def prepare(folder: Path, model: Model) -> None:
    objects = folder / "objects.npz" if model.objects else None
    features = folder if model.features else None
    mmcap.prepare("multi30k", folder, folder / "data", features=features, objects=objects)


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of smooth noise, at the usual size of COCO's."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for number in range(count):
        small = Image.fromarray(random.integers(256, size=(120, 160, 3), dtype=np.uint8))
        small.resize((640, 480)).save(folder / f"{number:05}.jpg", quality=90)
