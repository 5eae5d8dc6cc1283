"""Whole commands. A round starts a new process, and the first finds an empty compilation cache."""

import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

from bench import published
from bench.works import MODELS, Round, Work
from mmcap.io.writing import write_text

_PEER = Path(__file__).parent / "peer"


def _lines(*arguments: object, given: str = "") -> list[str]:
    # With -P, a script cannot import its neighbours in place of libraries of the same names.
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout.splitlines()


def _epoch(side: str, work: Work, overrides: list[str], folder: Path) -> None:
    """mmcap also validates and stores its run. The peer only trains."""
    if side == "mmcap":
        keys = [*work.settings(overrides), "train.max_epochs=1"]
        places = ["--data", folder / "data", "--out", mkdtemp(dir=folder)]
        _lines("-m", "mmcap", "train", MODELS[work.model].config, *keys, *places)
    else:
        _lines("-m", "bench.worker", side, work.model, folder, *overrides, given="open\nround\n")


def command(side: str, work: Work, overrides: list[str], folder: Path) -> Round:
    if work.kind == "training":
        return lambda: (1, _epoch(side, work, overrides, folder))
    config, base = work.config(overrides), folder / published.BASE
    length = config.decode.max_length
    options = ["--model", base, "--beam", work.beam, "--max-length", length]
    if work.kind == "captioning":
        (photo,), prompt = published.photographs(folder, work), config.model.prompt
        ours = ["-m", "mmcap", "caption", photo, "--prompt", prompt, *options]
        theirs = [_PEER / "smolvlm.py", base, photo, prompt, length]
    else:
        file = Path(mkdtemp(dir=folder), published.SENTENCES)
        write_text(file, "\n".join(published.sentences(folder, work)))
        ours = ["-m", "mmcap", "translate", file, *options]
        theirs = [_PEER / "t5.py", base, file, work.beam, length]
    return lambda: (1, _lines(*(ours if side == "mmcap" else theirs)))
