"""The wording of each sort of finding. Every module here registers its own with `words_for`."""

import importlib
import pkgutil

from rankwatch.present.wording.words import words_for

__all__ = ["words_for"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
