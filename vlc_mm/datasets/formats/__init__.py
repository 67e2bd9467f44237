"""The annotation formats, one module each, and the four names that a new format needs.

A format of your own imports `FORMATS`, `AnnotationFile`, `AnnotationFormat` and `Record` from here.
See docs/tutorials/add-a-format.md. Every module in this folder is imported automatically, so a new
file here registers its format without any other edit.
"""

import pkgutil
from importlib import import_module

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record

__all__ = ['FORMATS', 'AnnotationFile', 'AnnotationFormat', 'Record']

for _module in pkgutil.iter_modules(__path__):
    import_module(f'{__name__}.{_module.name}')
