"""VLC for OpenMMLab.

Importing this package loads no torch. It only arms the bridges of `vlc_mm.compat`;
`vlc_mm.registry` registers the components.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlc_mm.compat import arm_bridges
from vlc_mm.errors import InputError

if TYPE_CHECKING:
    from vlc_mm.apis import Predictor, load_model

__version__ = '0.1.0'
__all__ = ['InputError', 'Predictor', '__version__', 'load_model']

arm_bridges()


def __getattr__(name: str) -> Any:
    if name not in ('Predictor', 'load_model'):
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module('vlc_mm.apis'), name)
