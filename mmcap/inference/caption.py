"""Captioning photographs: the choice of a model, pictures of attention, and the outputs."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from mmcap.data.captions import language_code
from mmcap.distributed import hosts
from mmcap.inference.describe import as_images, loose_tasks
from mmcap.inference.jobs import Row, Rows, TableJob, digest, search_digest
from mmcap.inference.model import BEST_CAPTIONER, BEST_TRANSLATOR, Model, Models, load
from mmcap.inference.search import options_for
from mmcap.ingest.results import check_results_path
from mmcap.io import urls
from mmcap.io.console import note
from mmcap.io.errors import MmcapError, some
from mmcap.io.files import PathLike
from mmcap.io.validation import check_arguments, checked
from mmcap.io.writing import Snapshot, check_output, write_text
from mmcap.runs.run import Checkpoint
from mmcap.vision.published import Published
from mmcap.vision.sentences import MATCH

_COLUMNS = ("image", "lang", "caption", "mean_logprob", "error")
_CHUNK = 256  # photographs; a kill loses at most this many
_DINOV2_WIDTH, _SIGLIP_WIDTH = 384, 768  # of the vectors that `captioner` and `everyday` read
# The base of the best captioner, so that a prompt needs no further download.
_ANSWERS_PROMPTS = "HuggingFaceTB/SmolVLM-500M-Instruct"
_WORDING = ("prefix", "require", "forbid")


def _extractor_of(image: Any) -> str | None:
    """The network that a shipped model takes these features from."""
    if isinstance(image, Mapping):
        return "dinov2" if "objects" in image else _extractor_of(image.get("image"))
    if isinstance(image, str | Image.Image):
        return None
    return {(_DINOV2_WIDTH,): "dinov2", (_SIGLIP_WIDTH,): "siglip"}.get(np.shape(image))


def _best_model(images: Sequence[Any], request: Mapping[str, Any]) -> str:
    """The best captioner, unless the request needs something that only a smaller one has."""
    extractors = set(map(_extractor_of, images))
    if request["backbone"]:
        extractors.add(Published(str(request["backbone"])).kind)
    needs = {
        "--source": request.get("source") is not None,
        "--pictures": request["pictures"],
        "attention": request.get("attention"),
        "--detector": request["detector"],
        "DINOv2": "dinov2" in extractors,
        "--n-best in German": request.get("n_best") and request.get("lang") == "de",
    }
    if not (needed := [name for name, is_needed in needs.items() if is_needed]):
        return "everyday" if request.get("match") or "siglip" in extractors else BEST_CAPTIONER
    if request.get("match"):
        raise MmcapError(
            f"--match needs the model everyday, and {needed[0]} needs captioner. Leave one out."
        )
    return "captioner"


@dataclass(frozen=True)
class _Writer:
    """A captioner with its options, and any translator that then rewrites its English."""

    model: Model
    options: dict[str, Any]
    translator: Model | None = None
    translating: dict[str, Any] = field(default_factory=dict)  # the translator's options

    @classmethod
    def of(cls, model: Model, translator: Model | None, options: dict[str, Any]) -> "_Writer":
        """The language and the wording concern the text that is written last."""
        if translator is None:
            if (lang := options.get("lang")) not in (None, "en") and model.languages == ("en",):
                raise MmcapError(
                    f"{model.name} writes en, and not {lang!r}. For de or fr, add --translator "
                    f"{BEST_TRANSLATOR}."
                )
            return cls(model, options)
        if translator.config.data.source != "en":
            raise MmcapError(f"{translator.name} does not read English. Name another --translator.")
        if options.get("n_best") or options.get("attention"):
            raise MmcapError("a translated caption has neither --n-best nor attention.")
        theirs = {name: options.get(name) for name in ("lang", *_WORDING)}
        theirs["lang"] = loose_tasks(translator, False, True, theirs["lang"])[0].lang
        ours = {name: x for name, x in options.items() if name not in theirs}
        return cls(model, ours | {"lang": "en"}, translator, theirs)

    def describe(self, images: Sequence[Any], positions: Sequence[int]) -> list[dict[str, Any]]:
        results = self.model.describe(images, positions=positions, **self.options)
        if self.translator is None:
            return results
        english = [result.get("caption", "") for result in results]
        translations = self.translator.describe(source=english, **self.translating)
        return [
            result | new | {"english": text}
            if "caption" in result
            else result | {"lang": new["lang"]}
            for result, text, new in zip(results, english, translations, strict=True)
        ]

    @property
    def lang(self) -> str:
        has_source = self.options.get("source") is not None
        own = loose_tasks(self.model, True, has_source, self.options.get("lang"))[0].lang
        return self.translating.get("lang", own)

    @property
    def searches(self) -> str:
        """A digest of the models and of their decoding options."""
        stages = [(self.model, self.options), (self.translator, self.translating)]
        return "".join(
            search_digest(model, options_for(model, _decoding(options)))
            for model, options in stages
            if model is not None
        )


def _decoding(options: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if name not in ("lang", "source", "match")}


def _picture_paths(
    names: Sequence[str | int], folder: Path, overwrite: bool
) -> dict[Path, Snapshot]:
    """NAME.attention.png for each photograph, numbered where they share a name."""
    seen: Counter[str] = Counter()
    paths = {}
    for stem in (Path(str(name)).stem for name in names):
        seen[stem.casefold()] += 1
        number = seen[stem.casefold()]
        path = folder / f"{stem}.attention{f'-{number}' if number > 1 else ''}.png"
        paths[path] = check_output(path, overwrite)
    return paths


def _table_job(
    out: Path, images: Sequence[Any], shard: hosts.Shard, overwrite: bool, options: dict[str, Any]
) -> TableJob:
    check_results_path(out, bool(options.get("n_best") or options.get("attention")))
    if not all(isinstance(image, str) for image in images):
        raise MmcapError("with --out, the photographs must be files, so that rows can name them.")
    if not isinstance(options.get("source"), str | None):
        raise MmcapError("with --out, the source must be one sentence for all the photographs.")
    if jax.process_count() > 1:
        out = out.with_suffix(f".{shard}{out.suffix}")
    return TableJob(out, overwrite)


def _status(name: str) -> tuple[int, int, int]:
    """A file's size and times. The last changes even if a replacement brings its own date along."""
    with suppress(OSError):
        status = Path(name).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return 0, 0, 0


def _write_rows(
    job: TableJob, writer: _Writer, all_names: list[str], shard: hosts.Shard
) -> dict[str, Any]:
    writer = replace(writer, options=writer.options | {"mean_logprob": True})
    own, lang = shard.rows(len(all_names)), writer.lang
    names = all_names[own.start : own.stop]
    match, source = writer.options.get("match"), writer.options.get("source")
    recipe = writer.model.feature_source.extractor.recipe
    looking = (recipe.digests, recipe.size, recipe.crop_from, recipe.resample, recipe.colours)
    further = {"english": writer.translator, MATCH: match, "cut_off": True}

    def work(indices: list[int]) -> list[Row]:
        with hosts.alone():
            return writer.describe([names[n] for n in indices], [own[n] for n in indices])

    def check() -> None:
        left_out = {job.stored(stamp)["image"] for stamp in job.places} - set(all_names)
        if lost := sorted(name for name in left_out if Path(name).exists()):
            raise MmcapError(
                f"{job.out} has the captions of {some(lost, 3)}, which this command leaves out. "
                "Name those too, choose another --out, or pass --overwrite."
            )

    rows = Rows(
        stamps=[digest(name, str(Path(name).resolve()), _status(name)) for name in names],
        head=lambda index: {"image": names[index], "lang": lang},
        work=work,
        columns=(*_COLUMNS, *(name for name, is_there in further.items() if is_there)),
        text="caption",
        changed=lambda index: _status(names[index])[2],
    )
    settings = digest(writer.searches, looking, lang, source, bool(match), str(shard))
    return job.write(settings, rows, _CHUNK, check)


def _write_sidecars(
    writer: _Writer, names: list[str], own: range, overwrite: bool
) -> list[dict[str, Any]]:
    """Caption the photographs that have no .txt file yet. Each chunk is written as it is done."""
    paths = [Path(name).with_suffix(".txt") for name in names]
    owners = Counter(str(path.absolute()).casefold() for path in paths)
    if shared := [path for path, count in owners.items() if count > 1]:
        raise MmcapError(f"several photographs would share {some(shared, 3)}. Rename them.")
    lacking = [row for row in own if overwrite or not os.path.lexists(paths[row])]
    before = {row: check_output(paths[row], overwrite, [names[row]]) for row in lacking}
    if kept := len(own) - len(lacking):
        note(f"{kept:,} photographs have a .txt file already. --overwrite replaces those.")
    results = []
    for start in range(0, len(lacking), _CHUNK):
        rows = lacking[start : start + _CHUNK]
        found = writer.describe([names[row] for row in rows], rows)
        for row, result in zip(rows, found, strict=True):
            if "caption" in result:
                write_text(paths[row], result["caption"] + "\n", before[row])
            results.append({"image": names[row], **result})
    return results


@checked
def caption(
    photos: PathLike | Image.Image | Iterable[Any],
    *,
    model: Models | None = None,
    prompt: str | None = None,
    translator: Models | None = None,
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    base: PathLike | None = None,
    pictures: PathLike | None = None,
    out: PathLike | None = None,
    sidecars: bool = False,
    shard: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """Caption photographs.

    Args:
        photos: A photograph's path, a folder, a PIL image, an array of pixels or features, or a
            list of them, as in `Model.caption`.
        model: A shipped model's name, a run's folder or a `Model`. A list of them is an ensemble.
            The default is "smolvlm-coco". It is "everyday" for `match` or SigLIP's features, and
            "captioner" for a source, attention, objects or DINOv2.
        prompt: An instruction or a question for SmolVLM. The default model is then the base of
            "smolvlm-coco", without its adapter.
        translator: A model that translates the English captions into `lang`. Without `model`,
            the default for another language than English is "t5-multi30k".
        backbone: A folder with the backbone's weights, as in `load`.
        detector: A folder with the detector's weights, or its name if the run records none.
        base: A folder with the captioner's pretrained base, as in `load`.
        pictures: A folder for pictures that show the box which each word attended to most.
        out: A .jsonl, .json, .csv or .tsv file. The same call later captions only the photographs
            that are new, changed or failed. Each host of a distributed job adds its shard to the
            name.
        sidecars: Whether to write each caption into a .txt file beside its photograph. One that
            has such a file already is left out.
        shard: "K/N", to caption only part K of N, with K from 1 to N.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace pictures, sidecars, or an `out` written in another way.
        options: `lang`, `source`, `match` and the decoding options, as in `Model.describe`.

    Returns:
        A dict for each photograph, with "image", "lang" and "caption". "image" is its path, or
        else its index. For a photograph that cannot be read, "error" takes the place of "caption".
        A translated caption comes with its "english".
        With `out`, the numbers of its "rows" and of those that "failed" instead.

    >>> caption("photo.jpg")[0]["caption"]  # doctest: +SKIP
    'A small dog is jumping over a hurdle.'
    """
    check_arguments(Model.describe, None, [], **options)
    own_shard, images = hosts.own_shard(shard), as_images(photos)
    images = [os.fspath(x) if isinstance(x, os.PathLike) else x for x in images]
    if not images:
        raise MmcapError("name at least one photograph.")
    if remote := [x for x in images if isinstance(x, str) and urls.is_url(x)]:
        raise MmcapError(f"photos must be a local path, not {urls.spelled(remote[0])}.")
    if sidecars and (out or pictures or not all(isinstance(x, str) for x in images)):
        raise MmcapError("--sidecars takes photographs in files, and neither --out nor --pictures.")
    if out is not None and pictures:
        raise MmcapError("--pictures is for a few photographs. Leave out --out.")
    if pictures and not all(isinstance(x, str | Image.Image) for x in images):
        raise MmcapError("pictures are drawn on photographs. Pass those in place of features.")
    if out is None and jax.process_count() > 1:
        raise MmcapError("each host captions its own photographs. Name a file with --out.")
    job = None if out is None else _table_job(Path(out), images, own_shard, overwrite, options)
    own = own_shard.rows(len(images))
    names = [images[n] if isinstance(images[n], str) else n for n in own]
    drawn = _picture_paths(names, Path(pictures), overwrite) if pictures else {}
    if options.get("lang") is not None:
        options["lang"] = language_code(options["lang"])
    if pictures:
        options["attention"] = True
    if model is None:
        given = {"pictures": pictures, "backbone": backbone, "detector": detector}
        model = _best_model(images, options | given) if prompt is None else _ANSWERS_PROMPTS
        if options.get("lang") not in (None, "en") and model != "captioner":
            translator = translator or BEST_TRANSLATOR
    places: dict[str, Any] = {"backbone": backbone, "detector": detector, "base": base}
    loaded = load(model, checkpoint=checkpoint, prompt=prompt, **places)
    writer = _Writer.of(loaded, None if translator is None else load(translator), options)
    if job is not None:
        return _write_rows(job, writer, images, own_shard)
    if sidecars:
        return _write_sidecars(writer, images, own, overwrite)
    images = images[own.start : own.stop]
    found = writer.describe(images, own)
    results = [{"image": name, **result} for name, result in zip(names, found, strict=True)]
    for (path, before), image, result in zip(drawn.items(), images, results, strict=False):
        if "caption" in result:
            from mmcap.inference.picture import draw_attention  # matplotlib takes a second to load

            draw_attention(Path(image) if isinstance(image, str) else image, result, path, before)
            result["picture"] = str(path)
    return results
