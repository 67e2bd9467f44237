"""MMPretrain's `list_models` and `get_model` know only the models of its own index."""

from functools import cache
from pathlib import Path

from mmpretrain.apis.model import ModelHub

_SHIPPED = Path(__file__).parents[1] / '.mim'


@cache
def _register_ours() -> None:
    # MMPretrain refuses a name twice, and a user may have registered this index by hand.
    if not ModelHub.has('vlc_base_pretrain'):
        ModelHub.register_model_index(_SHIPPED / 'model-index.yml', config_prefix=_SHIPPED)


def apply() -> bool:
    register_theirs = ModelHub._register_mmpretrain_models

    # Every look-up calls this first, so no import pays for reading the index.
    def register_both() -> None:
        register_theirs()
        _register_ours()

    ModelHub._register_mmpretrain_models = staticmethod(register_both)
    return True
