"""VLC for OpenMMLab.

Importing this package loads no torch. It only schedules the patches of `vlc_mm.compat` and
`vlc_mm.integration`. Importing `vlc_mm.registry` registers the components.
"""

from typing import TYPE_CHECKING

from vlc_mm.compat import install_patches
from vlc_mm.errors import InputError
from vlc_mm.integration import install_integration
from vlc_mm.lazy import lazy_exports

if TYPE_CHECKING:
    from vlc_mm.apis import Predictor, load_model

__version__ = '0.1.0'
__all__ = ['InputError', 'Predictor', '__version__', 'load_model']

install_patches()
install_integration()

__getattr__ = lazy_exports(__name__, Predictor='apis', load_model='apis')
