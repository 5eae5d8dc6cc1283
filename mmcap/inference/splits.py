"""`generate`, `evaluate` and `logprob`: a model's work on a split, and its output files."""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.config.decoding import takes_decode_options
from mmcap.data.batches import Examples
from mmcap.data.captions import match_ids
from mmcap.distributed import hosts
from mmcap.inference.evaluation import Controls, Evaluation
from mmcap.inference.forced import token_log_probs
from mmcap.inference.inputs import member_inputs, open_data, tasks_for
from mmcap.inference.model import Model, Models, load
from mmcap.inference.search import described, note_cut_off, options_for
from mmcap.ingest.results import check_results_path, write_results, write_rows
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, check_aligned, read_aligned
from mmcap.io.validation import checked
from mmcap.io.writing import check_output
from mmcap.metrics.files import read_captions, scoring_options
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import MODEL_METRICS
from mmcap.metrics.scoring import choose
from mmcap.runs.run import Checkpoint, open_run


@checked
@takes_decode_options()
def generate(
    run: Models,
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
        run: A run's folder, a shipped model's name or a `Model`. A list of them is an ensemble.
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
        before = check_output(Path(out), overwrite, [sources])
        check_results_path(Path(out), bool(options.get("n_best") or options.get("attention")))
    model = load(run, checkpoint=checkpoint)
    images, source = open_data(model, data).split(split), model.config.data.source
    if sources is not None and source is not None:
        lines = read_aligned(Path(sources), len(images), f"the {split} split", encoding)
        images = images.with_captions(source, [[line] for line in lines])
    search, tasks = options_for(model, options), tasks_for(model, images, lang, without)
    if sources is not None and tasks[0].source is None:
        raise MmcapError(
            f"{model.name} reads no source sentence when it writes {tasks[0]}. Leave out --sources."
        )
    inputs = member_inputs(model, images, tasks)
    captions = model.search(inputs, search)
    note_cut_off(captions, search)
    results = [
        {"image_id": image, **described(caption, inputs[0], row)}
        for row, (image, caption) in enumerate(zip(images.ids, captions, strict=True))
    ]
    if out is not None:
        hosts.on_lead(write_results, Path(out), results, before)
    return results


def _kept_epochs(run: Any, writes: bool) -> list[int]:
    runs = [run] if isinstance(run, str | os.PathLike | Model) else list(run)
    if len(runs) != 1 or isinstance(runs[0], Model) or writes:
        raise MmcapError("--checkpoint all takes one run, and neither --out nor --per-image.")
    hosts.connect()
    if not (epochs := open_run(runs[0]).kept_epochs()):
        raise MmcapError(f"{runs[0]} has no checkpoints of epochs. Leave out --checkpoint.")
    return epochs


@checked
@takes_decode_options("output")
def evaluate(
    run: Models,
    split: str,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    shuffle: str | None = None,
    mask_source: float | None = None,
    metrics: Iterable[str] | None = None,
    tokenizer: str | None = None,
    intervals: bool = False,
    lowercase: bool = False,
    idf: PathLike | None = None,
    paraphrases: PathLike | None = None,
    instances: PathLike | None = None,
    out: PathLike | None = None,
    per_image: PathLike | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """Caption a split with a run, and score the captions.

    Args:
        run: A run's folder, a shipped model's name or a `Model`. A list of them is an ensemble.
        split: The split's name.
        data: A data set other than the one that the run was trained on.
        lang: The language to write, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        shuffle: "image" or "source". As a control, every image gets that input of another.
        mask_source: As a control, this share of the source words is hidden.
        metrics: Names, as a list or with commas.
        tokenizer: The tokeniser to score with. The default is the run's, or its language's.
        intervals: Whether to add each text metric's 95% bootstrap interval.
        lowercase: Whether sacreBLEU and chrF ignore case.
        idf: A data set whose training split gives CIDEr its n-gram weights.
        paraphrases: A paraphrase table for METEOR.
        instances: COCO's instance annotations, for `chair_s` and `chair_i`, which the default
            metrics then include.
        out: A file to write the captions to, as in `generate`.
        per_image: A JSON file to write each image's scores to.
        checkpoint: "best", "last" or an epoch. "all" scores every epoch that the run has kept.
        overwrite: Whether to replace those two files if they exist.
        options: `beam` and the later arguments, as in `DecodeOptions`. None means the run's own.

    Returns:
        The scores, as `mmcap.metrics.score` returns them. For `checkpoint="all"`, a list of
        those, each with its "epoch".

    >>> scores = evaluate("run", "val", metrics="cider,perplexity")
    >>> list(scores)
    ['cider', 'perplexity', 'images', 'signature']
    """
    names, controls = choose(metrics, MODEL_METRICS, instances), Controls(shuffle, mask_source)
    read = [paraphrases, instances]
    before = {path: check_output(Path(path), overwrite, read) for path in (out, per_image) if path}
    if out:
        check_results_path(Path(out))
    epochs = _kept_epochs(run, bool(before)) if checkpoint == "all" else []
    model = load(run, checkpoint=epochs[0] if epochs else checkpoint)
    images = open_data(model, data).split(split)
    search, tasks = options_for(model, options), tasks_for(model, images, lang, without)
    images, lang = tasks[0].captioned(images), tasks[0].lang
    tokenizer = tokenizer or model.metadata.scoring_tokenizer
    scoring = scoring_options(lang, lowercase, idf, paraphrases, tokenizer, instances)
    references = ReferenceSet(images.ids, images.captions(lang), lang, scoring)
    evaluation = Evaluation(model, images, tasks, references, controls)
    evaluation.warn_of_flattery(model)
    if epochs:
        sheets = (evaluation.score(load(run, checkpoint=n), search, names)[1] for n in epochs)
        return [{"epoch": n, **x.scores(intervals)} for n, x in zip(epochs, sheets, strict=True)]

    def keep(results: list[dict[str, Any]]) -> None:
        if out:
            hosts.on_lead(write_results, Path(out), results, before[out])

    texts, sheet = evaluation.score(model, search, names, keep)
    if per_image:
        hosts.on_lead(write_rows, Path(per_image), sheet.per_image(texts), before[per_image])
    return sheet.scores(intervals)


def _as_result(item: Any) -> Any:
    if not isinstance(item, tuple | list):
        return item
    if len(item) != 2:
        raise TypeError("logprob(): captions must be a path, or (image id, caption) pairs.")
    return {"image_id": item[0], "caption": item[1]}


@checked
def logprob(
    run: Models,
    captions: PathLike | Iterable[Any] | Mapping[Any, Any],
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    encoding: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    results_column: str | int | None = None,
    results_image_column: str | int | None = None,
    as_is: bool = False,
) -> list[dict[str, Any]]:
    """Compute the natural log-probabilities that a run's model gives to captions.

    Args:
        run: A run's folder, a shipped model's name or a `Model`. A list of them is an ensemble.
        captions: (image id, caption) pairs, or captions in any form that `score` takes. An image
            may recur.
        split: The split that holds the images.
        out: A JSON file to write the results to.
        data: A data set other than the one that the run was trained on.
        lang: The captions' language, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        encoding: The encoding of the text file, if it is not Unicode.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out`.
        results_column: The file's column of captions, as in `score`.
        results_image_column: Its column of images.
        as_is: Whether to take each of its lines as a caption, whatever it looks like.

    Returns:
        A dict for each caption, with its "logprob", its "tokens" including EOS, their
        "token_logprobs", and the "unknown" words. Such a word counts as no likelier than the least
        likely word of the vocabulary.

    >>> (result,) = logprob("run", [("scene00620.jpg", "Ein Zebra.")], "test")
    >>> result["tokens"], result["unknown"]
    (['ein', '<unk>', '<eos>'], ['zebra'])
    """
    if out is not None:
        before = check_output(Path(out), overwrite, [captions])
    model, where = load(run, checkpoint=checkpoint), f"the {split} split"
    images = open_data(model, data).split(split)
    origin = str(captions) if isinstance(captions, str | os.PathLike) else "the list of captions"
    if not isinstance(captions, str | os.PathLike | Mapping):
        captions = list(map(_as_result, captions))
    given = read_captions(
        captions, encoding, column=results_column, image_column=results_image_column, as_is=as_is
    )
    ids, texts = given.ids, given.captions
    if not texts:
        raise MmcapError("there are no captions to score.")
    if ids is None:
        ids, texts = images.ids, check_aligned(texts, origin, len(images), where)
    vocabulary = copy(model.vocabulary)
    vocabulary.drop_unknown = False  # a deleted word would cost nothing
    examples = Examples.encode([[text] for text in texts], vocabulary)
    examples = replace(examples, images=np.array(match_ids(ids, images.ids, origin, where)))
    inputs = member_inputs(model, images, tasks_for(model, images, lang, without))
    has_unknown = vocabulary.special.unk in examples.tokens.values
    log_probs = token_log_probs(model, inputs, examples, harsh=has_unknown)
    results = [
        {
            "image_id": image,
            "caption": text,
            "logprob": float(values.sum(dtype=np.float64)),
            "tokens": [vocabulary.tokens[number] for number in vocabulary.encode(text)],
            "token_logprobs": values.tolist(),
            "unknown": [
                word for word in vocabulary.tokenizer.tokenize(text) if word not in vocabulary
            ],
        }
        for image, text, values in zip(ids, texts, log_probs, strict=True)
    ]
    if out is not None:
        hosts.on_lead(write_rows, Path(out), results, before)
    return results
