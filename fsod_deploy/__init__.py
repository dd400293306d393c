"""Few-shot object detection, from ten boxes a class to a Triton server.

The names in `__all__`, which `__init__.pyi` lists, are the public interface. Every module and subpackage is private.
"""

import sys
from types import ModuleType

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the subpackage `export` would bind it here, in place of the function of that name."""
        if name not in __all__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
