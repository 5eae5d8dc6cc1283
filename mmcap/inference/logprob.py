"""The log-probability of captions that the user supplies."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike as OsPath
from pathlib import Path
from typing import Any

import numpy as np

from mmcap.base import hosts
from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike, check_output, read_aligned, write_json
from mmcap.data.batches import Examples
from mmcap.data.given import match_ids
from mmcap.data.names import ImageId
from mmcap.inference.columns import columns_for
from mmcap.inference.forced import token_log_probs
from mmcap.ingest.results import is_json, read_entries
from mmcap.runs.run import open_run
from mmcap.runs.tasks import task_for
from mmcap.text.tokenizer import tokenize


def logprob(
    run: PathLike,
    captions: PathLike | Iterable[tuple[ImageId, str]],
    split: str,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    lang: str | None = None,
    without: str | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Score captions of a split's images under the run's model, in natural logarithms.

    `captions` are (image id, caption) pairs or COCO results JSON, in which an image may recur, or
    a text file with a line an image. Each result has the sentence's `logprob`, its `tokens` with
    EOS, their `token_logprobs`, and the `unknown` words, which were dropped or read as UNK.
    `lang` and `without` are those of `generate`.
    """
    if out is not None:
        check_output(Path(out), overwrite)
    opened = open_run(run)
    images, where = opened.dataset(data).split(split), f"the {split} split"
    if not isinstance(captions, str | OsPath):
        origin, entries = "the list of captions", list(captions)
    elif is_json(path := Path(captions)):
        origin, entries = str(path), read_entries(path)
    else:
        origin, entries = (
            str(path),
            list(zip(images.ids, read_aligned(path, len(images), where), strict=True)),
        )
    if not entries:
        raise MmcapError("there are no captions to score.")
    vocabulary = opened.vocabulary
    examples = Examples.encode([[text] for _, text in entries], vocabulary)
    examples = replace(
        examples,
        images=np.array(match_ids([image for image, _ in entries], images.ids, origin, where)),
    )
    columns = columns_for(opened, images, task_for(opened.config, images, lang, without))
    log_probs = token_log_probs(opened.best(), columns, examples)
    results = [
        {
            "image_id": image,
            "caption": text,
            "logprob": float(values.sum(dtype=np.float64)),
            "tokens": [vocabulary.tokens[number] for number in vocabulary.encode(text)],
            "token_logprobs": values.tolist(),
            "unknown": [word for word in tokenize(text) if word not in vocabulary],
        }
        for (image, text), values in zip(entries, log_probs, strict=True)
    ]
    if out is not None:
        hosts.on_lead(write_json, Path(out), results)
    return results
