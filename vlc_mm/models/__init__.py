"""The encoder, its heads, and the tasks that join them."""

from vlc_mm.lazy import lazy_exports
from vlc_mm.models.backbones.encoder import VLCEncoder
from vlc_mm.models.backbones.frozen_vit import FrozenViTEncoder
from vlc_mm.models.backbones.siglip import SigLIPEncoder
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens
from vlc_mm.models.backbones.vision import VLCBackbone
from vlc_mm.models.heads.classifier import VLCNLVRHead, VLCVQAHead
from vlc_mm.models.heads.contrastive import VLCContrastiveHead
from vlc_mm.models.heads.decoder import VLCAnswerDecoder
from vlc_mm.models.heads.grounding import AffinityGroundingHead
from vlc_mm.models.heads.itm import VLCITMHead
from vlc_mm.models.heads.mim import VLCMIMHead
from vlc_mm.models.heads.mlm import VLCMLMHead
from vlc_mm.models.heads.wpa import VLCWPAHead
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.models.tasks.answer_generation import VLCAnswerGeneration
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.grounding import VLCGrounding
from vlc_mm.models.tasks.matching import VLCMatching
from vlc_mm.models.tasks.nlvr import VLCNLVR
from vlc_mm.models.tasks.pretraining import VLCPretraining
from vlc_mm.models.tasks.retrieval import VLCRetrieval
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.models.tasks.vqa import VLCVQA

__all__ = [
    'VLCNLVR',
    'VLCVQA',
    'AffinityGroundingHead',
    'Encoding',
    'FrozenViTEncoder',
    'GRURetriever',
    'ImageTokens',
    'ResNetFeatures',
    'SelfRetrievalCaptioner',
    'SigLIPEncoder',
    'TaskSpec',
    'TextTokens',
    'TopDownDecoder',
    'VLCAnswerDecoder',
    'VLCAnswerGeneration',
    'VLCBackbone',
    'VLCContrastiveHead',
    'VLCDataPreprocessor',
    'VLCEncoder',
    'VLCFeatures',
    'VLCGrounding',
    'VLCITMHead',
    'VLCMIMHead',
    'VLCMLMHead',
    'VLCMatching',
    'VLCNLVRHead',
    'VLCPretraining',
    'VLCRetrieval',
    'VLCRetriever',
    'VLCTask',
    'VLCVQAHead',
    'VLCWPAHead',
]

# Released under this name. `vlc_mm.captioning` imports this package, so the import is lazy.
__getattr__ = lazy_exports(
    __name__,
    SelfRetrievalCaptioner='captioning.captioner',
    TopDownDecoder='captioning.decoder',
    ResNetFeatures='captioning.encoders',
    VLCFeatures='captioning.encoders',
    GRURetriever='captioning.retrievers',
    VLCRetriever='captioning.retrievers',
)
