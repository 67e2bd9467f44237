"""The annotation formats, one module each, and the four names that a new format needs.

Every module in this folder is imported, so a new file registers its format with no other edit.
A format outside vlc_mm imports the names below; see "Adding a format" in docs/data.md.
"""

import pkgutil
from importlib import import_module

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record

__all__ = ['FORMATS', 'AnnotationFile', 'AnnotationFormat', 'Record']

for _module in pkgutil.iter_modules(__path__):
    import_module(f'{__name__}.{_module.name}')
