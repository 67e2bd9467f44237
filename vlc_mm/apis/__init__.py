"""What the commands do, callable from Python."""

import vlc_mm.registry  # noqa: F401
from vlc_mm.apis.configs import load_config
from vlc_mm.apis.conversion import convert
from vlc_mm.apis.models import load_model
from vlc_mm.apis.runs import evaluate, train

__all__ = ['convert', 'evaluate', 'load_config', 'load_model', 'train']
