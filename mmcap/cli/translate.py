import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

import mmcap
from mmcap.cli import options


def _readable(file: Path, scratch: str) -> Path:
    """Standard input is kept in a file, to be decoded as any other."""
    if str(file) != "-":
        return file
    with (kept := Path(scratch, "stdin")).open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    return kept


def command(
    file: Annotated[Path, Argument(help="Text with a sentence a line, or - for standard input.")],
    model: Annotated[
        list[str] | None,
        Option(
            help="A run or a shipped name. Repeat it for an ensemble. Default: translator-en-de."
        ),
    ] = None,
    lang: options.Lang = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    no_repeat: options.NoRepeat = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    out: Annotated[Path | None, Option(help="Write here, and not to standard output.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Translate plain text, a line in and a line out."""
    with TemporaryDirectory() as scratch:
        lines = mmcap.translate(
            _readable(file, scratch),
            out,
            model=model or "translator-en-de",
            lang=lang,
            beam=beam,
            length_penalty=length_penalty,
            no_repeat=no_repeat,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            batch_size=batch_size,
            overwrite=overwrite,
        )
    for line in lines if out is None else ():
        print(line)
