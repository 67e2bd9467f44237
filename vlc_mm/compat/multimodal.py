"""Lets `mmpretrain.models` be imported with a current transformers.

MMPretrain's BLIP and OFA import names that transformers has removed, which breaks all its models.
"""

from importlib import import_module

from mmpretrain.utils import dependency


def apply() -> bool:
    """Switch off MMPretrain's multimodal models, if those names are missing."""
    if not dependency.WITH_MULTIMODAL:
        return False
    if hasattr(import_module('transformers.modeling_utils'), 'apply_chunking_to_forward'):
        return False
    # The multimodal data sets still work, and read the same switch as they are imported.
    import_module('mmpretrain.datasets')
    dependency.WITH_MULTIMODAL = False
    return True
