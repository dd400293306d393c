"""Installed as `fsod_deploy.py`. It puts the full package in its own place, or without one the runtime's copy.

pip deletes a file with either of two packages that have it, so the copy lies in a folder of another name. Python
prefers the full package's folder to this file beside it, and only comes here if that is absent or elsewhere.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from itertools import chain
from pathlib import Path


def _find() -> ModuleSpec:
    on_path = (PathFinder.find_spec(__name__, [entry]) for entry in sys.path)
    editable = (finder.find_spec(__name__, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    for spec in chain(on_path, editable):
        if spec and spec.origin and spec.submodule_search_locations:
            return spec
    return spec_from_file_location(__name__, Path(__file__).with_name("_fsod_deploy_runtime") / "__init__.py")


_spec = _find()
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
