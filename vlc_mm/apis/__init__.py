"""What the commands do, callable from Python."""

import vlc_mm.registry  # noqa: F401
from vlc_mm.apis.configs import load_config
from vlc_mm.apis.runs import evaluate, train

__all__ = ['evaluate', 'load_config', 'train']
