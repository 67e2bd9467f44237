"""VLC for OpenMMLab.

Importing this package loads no torch. It only arms the bridges of `vlc_mm.compat`;
`vlc_mm.registry` registers the components.
"""

from typing import TYPE_CHECKING, Any

from vlc_mm.compat import arm_bridges
from vlc_mm.errors import InputError

if TYPE_CHECKING:
    from vlc_mm.apis import load_model

__version__ = '0.1.0'
__all__ = ['InputError', '__version__', 'load_model']

arm_bridges()


def __getattr__(name: str) -> Any:
    if name != 'load_model':
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    from vlc_mm.apis import load_model

    return load_model
