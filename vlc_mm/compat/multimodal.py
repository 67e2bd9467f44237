"""MMPretrain's BLIP and OFA need names that transformers removed, which breaks all its models."""

from importlib import import_module

from mmpretrain.utils import dependency


def apply() -> bool:
    if not dependency.WITH_MULTIMODAL:
        return False
    if hasattr(import_module('transformers.modeling_utils'), 'apply_chunking_to_forward'):
        return False
    # The multimodal data sets still work, and read the same switch as they are imported.
    import_module('mmpretrain.datasets')
    dependency.WITH_MULTIMODAL = False
    return True
