"""The public functions, one for each command, and what only they need."""

import lazy_loader

# __init__.pyi names all that other packages may use. Each name is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
