"""Importing the file or module that `--plugin` names."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from mmcap.base.errors import MmcapError


def _is_module(name: str) -> bool:
    try:
        return all(part.isidentifier() for part in name.split(".")) and find_spec(name) is not None
    except ModuleNotFoundError:  # its package is missing
        return False


def import_plugin(name: str) -> None:
    """An error in the plugin's own code keeps its traceback, which its author needs."""
    path = Path(name)
    spec = spec_from_file_location(f"mmcap_plugin_{path.stem}", path) if path.is_file() else None
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    elif _is_module(name):
        import_module(name)
    else:
        raise MmcapError(
            f"--plugin {name} is neither a .py file nor a module that can be imported."
        )
