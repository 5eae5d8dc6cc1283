import json as json_module
from collections import Counter
from typing import Annotated, Any

from typer import Option

import mmcap
from mmcap.base.console import warn
from mmcap.base.errors import MmcapError, some
from mmcap.cli import options


def _print(facts: dict[str, Any]) -> None:
    print("versions:", ", ".join(f"{name} {x}" for name, x in facts["versions"].items()))
    kinds = Counter(device["kind"] for device in facts["devices"])
    print("devices:", ", ".join(f"{count} × {kind}" for kind, count in kinds.items()))
    print("hosts:", facts["hosts"])
    print("Java:", facts["java"] or "none")
    cache = facts["cache"] or {"folder": "off", "programs": None}
    size = ""
    if cache["programs"] is not None:
        size = f" ({cache['programs']:,} programs, {cache['bytes'] / 1e6:,.0f} MB)"
    print(f"compilation cache: {cache['folder']}{size}")
    for check in facts["checks"]:
        verdict = "ok" if check["passed"] else "FAILED"
        print("{name}: {}; error {error:.0e}, allowed {tolerance:.0e}".format(verdict, **check))


def command(
    numerics: Annotated[bool, Option(help="Check the devices' arithmetic.")] = True,
    json: options.Json = False,
) -> None:
    """Show the versions, devices, Java and cache, and check the devices against the CPU."""
    facts = mmcap.doctor(numerics=numerics)
    if json:
        print(json_module.dumps(facts))
    else:
        _print(facts)
    for warning in facts["warnings"]:
        warn(warning)
    if failed := [check["name"] for check in facts["checks"] if not check["passed"]]:
        raise MmcapError(
            f"the devices disagree with the CPU on: {some(failed)}. Do not trust their results. "
            "Update JAX and the driver, or set JAX_PLATFORMS=cpu."
        )
