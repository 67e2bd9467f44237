"""VLC for OpenMMLab.

Importing this package loads no torch. It only arms the bridges of `vlc_mm.compat`;
`vlc_mm.registry` registers the components.
"""

from vlc_mm.compat import arm_bridges
from vlc_mm.errors import InputError

__version__ = '0.1.0'
__all__ = ['InputError', '__version__']

arm_bridges()
