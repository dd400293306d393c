"""Few-shot object detection, from ten boxes a class to a Triton server.

The names in `__all__`, which `__init__.pyi` lists, are the public interface. Every module and subpackage is private.
"""

import sys
from types import ModuleType
from typing import NoReturn

import lazy_loader

from .edition import RUNTIME_ONLY, needs_full

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_IN_RUNTIME = (
    *("load", "load_tasks", "predict", "benchmark", "doctor", "__version__"),
    *("Connection", "Dataset", "Detection", "Detections", "Detector", "Frame", "TaskGroup"),
)


def _absent(name: str) -> type:
    """A class, so that it can stand in an annotation too. Only a call fails, and `import` and `help` work."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise needs_full(f"fsod_deploy.{name}")

    return type(name, (), {"__new__": refuse, "__doc__": "Needs the full package, fsod-deploy."})


if RUNTIME_ONLY:
    globals().update({name: _absent(name) for name in __all__ if name not in _IN_RUNTIME and "Error" not in name})


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the subpackage `export` would bind it here, in place of the function of that name."""
        if name not in __all__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
