"""The log-probability of captions that the user supplies."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike as OsPath
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import hosts
from mmcap.base.arguments import checked
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, check_aligned
from mmcap.base.writing import check_output
from mmcap.data.batches import Examples
from mmcap.data.given import match_ids
from mmcap.data.names import ImageId
from mmcap.inference.forced import token_log_probs
from mmcap.inference.inputs import inputs_for
from mmcap.ingest.results import read_results, write_rows
from mmcap.runs.run import Checkpoint, open_run
from mmcap.runs.tasks import resolve_task


@checked
def logprob(
    run: PathLike,
    captions: PathLike | Iterable[tuple[ImageId, str]],
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    encoding: str | None = None,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Compute the natural log-probabilities that a run's model gives to captions.

    Args:
        run: A run's folder or a shipped model's name.
        captions: (image id, caption) pairs or a COCO results file, in which an image may recur, or
            a text file with a line for each image.
        split: The split that holds the images.
        out: A JSON file to write the results to.
        data: A data set other than the one that the run was trained on.
        lang: The captions' language, if the model knows several.
        without: "image" or "source", to withhold that input from a model that reads both.
        encoding: The encoding of the text file, if it is not Unicode.
        checkpoint: "best", "last" or an epoch.
        overwrite: Whether to replace an existing `out`.

    Returns:
        A dict for each caption, with its "logprob", its "tokens" including EOS, their
        "token_logprobs", and the "unknown" words, which were dropped or read as UNK.

    >>> (result,) = logprob("run", [("scene00620.jpg", "Ein Zebra.")], "test")
    >>> result["tokens"], result["unknown"]
    (['ein', '<eos>'], ['zebra'])
    """
    if out is not None:
        before = check_output(Path(out), overwrite)
    opened = open_run(run)
    images, where = opened.dataset(data).split(split), f"the {split} split"
    if not isinstance(captions, str | OsPath):
        origin, entries = "the list of captions", list(captions)
        if not all(len(pair) == 2 and isinstance(pair[1], str) for pair in entries):
            raise TypeError("logprob(): captions must be a path, or (image id, caption) pairs.")
    else:
        origin = str(captions)
        ids, texts, _ = read_results(Path(captions), encoding)
        if ids is None:
            ids, texts = images.ids, check_aligned(texts, origin, len(images), where)
        entries = list(zip(ids, texts, strict=True))
    if not entries:
        raise MmcapError("there are no captions to score.")
    vocabulary = opened.vocabulary
    examples = Examples.encode([[text] for _, text in entries], vocabulary)
    examples = replace(
        examples,
        images=np.array(match_ids([image for image, _ in entries], images.ids, origin, where)),
    )
    inputs = inputs_for(opened, images, resolve_task(opened.config, images, lang, without))
    log_probs = token_log_probs(opened.load(checkpoint), inputs, examples)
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
        for (image, text), values in zip(entries, log_probs, strict=True)
    ]
    if out is not None:
        hosts.on_lead(write_rows, Path(out), results, before)
    return results
