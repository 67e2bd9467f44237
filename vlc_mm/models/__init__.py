"""The encoder, its heads, and the tasks that join them."""

from vlc_mm.models.backbones.encoder import Encoding, VLCEncoder
from vlc_mm.models.heads.grounding import AffinityGroundingHead
from vlc_mm.models.heads.itm import VLCITMHead
from vlc_mm.models.heads.mim import VLCMIMHead
from vlc_mm.models.heads.mlm import VLCMLMHead
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.models.tasks.grounding import VLCGrounding
from vlc_mm.models.tasks.pretraining import VLCPretraining

__all__ = [
    'AffinityGroundingHead',
    'Encoding',
    'VLCDataPreprocessor',
    'VLCEncoder',
    'VLCGrounding',
    'VLCITMHead',
    'VLCMIMHead',
    'VLCMLMHead',
    'VLCPretraining',
]
