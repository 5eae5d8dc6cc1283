"""llama.cpp's server as a peer on the CPU, on the weights of SmolVLM.

Its weights are float32, but it rounds to float16 in GELU and in attention's keys and values. So a
few captions may differ. Its speed depends on the instructions that it was compiled for, and so the
table names them beside its version.
"""

import atexit
import base64
import io
import json
import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from joblib import cpu_count
from PIL import Image
from tokenizers import Tokenizer

from bench import published
from bench.works import LLAMA_SERVER, Round, Work
from mmcap.config.keys import Config

_LANGUAGE_MODEL, _PROJECTOR = "language_model.gguf", "mmproj.gguf"
_HOST = "127.0.0.1"
_SLOTS = 32  # the most captions that are decoded together, as on PyTorch's side
_START_SECONDS = 300
_VECTORS = ("AVX512", "AVX2", "AVX", "SSE3", "SVE", "NEON")  # the widest come first
_servers = ExitStack()
atexit.register(_servers.close)
_build: list[str] = []  # the server's vector instructions, and BLAS if it has that


def convert(folder: Path) -> None:
    """This needs PyTorch, so it runs in a process whose memory is not counted."""
    files = (folder / _LANGUAGE_MODEL, folder / _PROJECTOR)
    import_module("bench.gguf_files").write(folder / published.BASE, *files)


def _says(option: str) -> str:
    done = subprocess.run([LLAMA_SERVER, option], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def _ask(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    with closing(HTTPConnection(_HOST, port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"{LLAMA_SERVER} answered {path} with {reply.read().decode()}")
        return json.load(reply)


def _start(folder: Path, slots: int, length: int) -> tuple[int, str]:
    """Start a server with slots of `length` tokens. Return its port and its mark for an image."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    options = {
        "--model": folder / _LANGUAGE_MODEL,
        "--mmproj": folder / _PROJECTOR,
        "--host": _HOST,
        "--port": port,
        "--threads": cpu_count(),
        "--parallel": slots,
        "--ctx-size": slots * length,
        "--flash-attn": "on",
        "--cache-ram": 0,  # or a round would reuse the previous round's images
        "--device": "none",
    }
    command = [LLAMA_SERVER, "--offline", "--no-webui"]
    command += [str(part) for option in options.items() for part in option]
    # The vision tower uses a build's BLAS library only if it is asked to.
    if not (has_blas := "BLAS:" in _says("--list-devices")):
        command.append("--no-mmproj-offload")
    environment = os.environ | ({"MTMD_BACKEND_DEVICE": "BLAS"} if has_blas else {})
    log = _servers.enter_context(TemporaryFile("a+", errors="replace"))  # noqa: SIM115
    server = _servers.enter_context(
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    )
    _servers.callback(server.terminate)
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            marker = _ask(port, "/props")["media_marker"]
            log.seek(0)
            features = re.findall(r"(\w+) = 1 \|", log.read())
            _build[:] = [name for name in _VECTORS if name in features][:1] + ["BLAS"] * has_blas
            return port, marker
        time.sleep(0.1)
    log.seek(0)
    raise SystemExit(f"{log.read()}\nerror: {LLAMA_SERVER} did not start. Its log is above.")


def close() -> None:
    """End the server and wait for it. Its peak memory then counts as a child's."""
    _servers.close()


def _square(photo: Path, settings: dict[str, Any]) -> str:
    """The pixels that the other sides see, as a bitmap in base 64. llama.cpp's filter differs."""
    longest, side = (settings[key]["longest_edge"] for key in ("size", "max_image_size"))
    picture, file = Image.open(photo).convert("RGB"), io.BytesIO()
    shorter = int(longest / (max(picture.size) / min(picture.size)))
    size = (longest, shorter + shorter % 2)
    picture = picture.resize(
        size if picture.width >= picture.height else size[::-1], settings["resample"]
    )
    picture.resize((side, side), settings["resample"]).save(file, "BMP")
    return base64.b64encode(file.getvalue()).decode()


def captioning(side: str, work: Work, config: Config, folder: Path) -> Round:
    base, photos = folder / published.BASE, published.photographs(folder, work)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    settings = json.loads((base / "preprocessor_config.json").read_text())
    before, after = "<|im_start|>User", f"{config.model.prompt}<end_of_utterance>\nAssistant:"
    marks = ":<fake_token_around_image><global-img><fake_token_around_image>"  # the server's part
    length = len(tokenizer.encode(before + marks + after)) + published.tokens(folder, work).shape[1]
    slots = min(_SLOTS, len(photos))
    port, image = _start(folder, slots, length + config.decode.max_length + 1)
    request = {
        "n_predict": config.decode.max_length,
        "samplers": ["top_k"],
        "top_k": 1,
        "cache_prompt": False,
        "return_tokens": True,
    }

    def one(photo: Path) -> str:
        pixels = _square(photo, settings)
        prompt = {"prompt_string": before + image + after, "multimodal_data": [pixels]}
        reply = _ask(port, "/completion", request | {"prompt": prompt})
        if (read := reply["timings"]["prompt_n"]) != length:
            raise SystemExit(
                f"error: llama.cpp read a prompt of {read} tokens and the other sides one of "
                f"{length}, so they do not do the same work."
            )
        return " ".join(tokenizer.decode(reply["tokens"]).split())

    def caption() -> tuple[int, list[str]]:
        with ThreadPoolExecutor(slots) as threads:
            return len(photos), list(threads.map(one, photos))

    return caption


def about() -> dict[str, Any]:
    version = _says("--version").partition("version: ")[2].partition("\n")[0]
    return {
        "version": " ".join(["llama.cpp", version, *_build]),
        "accelerator": None,
        "device_bytes": None,
    }
