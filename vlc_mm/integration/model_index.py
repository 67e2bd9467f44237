"""Adds the shipped configs to the models that MMPretrain's `list_models` and `get_model` know."""

from pathlib import Path

from mmpretrain.apis.model import ModelHub

_MIM_FOLDER = Path(__file__).parents[1] / '.mim'


def apply() -> bool:
    """Register our model index at the first look-up, so that no import pays for reading it."""
    register_stock_models = ModelHub._register_mmpretrain_models

    def register_models() -> None:
        register_stock_models()
        # Every look-up calls this, and MMPretrain refuses to register a name twice.
        if not ModelHub.has('vlc_base_pretrain'):
            index = _MIM_FOLDER / 'model-index.yml'
            ModelHub.register_model_index(index, config_prefix=_MIM_FOLDER)

    ModelHub._register_mmpretrain_models = staticmethod(register_models)
    return True
