"""The benchmark's table."""

import os
import platform
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = ", AVX-512" if "avx512f" in text else ""
    return f"{name[1] if name else platform.processor()}{vectors}, {os.cpu_count()} cores"


def _rate(value: float) -> str:
    return f"{value:,.{(value < 20) + (value < 2)}f}"


def _row(name: str, side: dict[str, Any], unit: str) -> dict[str, str]:
    if unit == "commands":
        check = f"cold {side['first_seconds']:.1f} s, warm {1 / side['per_second']['median']:.1f} s"
    elif "last_loss" in side:
        check = f"loss {side['last_loss']:.2f}"
    elif "correlation" in side:
        check = f"correlation {side['correlation']:.5f}"
    elif "same_captions" in side:
        check = f"{side['same_captions']:.1%} same, {side['words_per_caption']:.1f} words"
    else:
        check = f"{1e3 / side['per_second']['median']:.3f} ms a step"
    ratio = "{median:.2f} ({min:.2f}–{max:.2f})".format(**side["mmcap_ratio"])
    return {
        "Side": name,
        "A second": "{} ({}–{}) ".format(*map(_rate, side["per_second"].values())) + unit,
        "mmcap / side": "" if name == "mmcap" else ratio,
        "GEMM share": f"{side['share_of_gemm']:.0%}" if "share_of_gemm" in side else "",
        "Compiling": f"{side['compile_seconds']:.0f} s",
        "Peak memory": f"{(side['device_bytes'] or side['host_bytes']) / 1e9:.1f} GB",
        "Check": check,
    }


def table(result: dict[str, Any]) -> str:
    works = result["works"].values()
    rows = [
        {"Work": work["title"] if name == "mmcap" else ""} | _row(name, side, work["unit"])
        for work in works
        for name, side in work["sides"].items()
    ]
    sides = [side for work in works for side in work["sides"].values()]
    versions = ", ".join(sorted({side["version"] for side in sides}))
    gemm = max(work["gemm_gflops"] for work in works)
    heading = (
        f"{sides[0]['accelerator'] or result['processor']}; GEMM {gemm:.0f} GFLOP/s; {versions}"
    )
    return f"{heading}\n\n{tabulate(rows, 'keys', 'github')}"
