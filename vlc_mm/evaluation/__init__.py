"""Metrics."""

from vlc_mm.evaluation.captions import CaptionMetric, SelfRetrievalMetric
from vlc_mm.evaluation.dump import DumpPredictions
from vlc_mm.evaluation.grounding import GroundingMetric
from vlc_mm.evaluation.matching import KiloGramMetric, WinogroundMetric
from vlc_mm.evaluation.nlvr import NLVRMetric
from vlc_mm.evaluation.pretraining import PretrainingMetric
from vlc_mm.evaluation.questions import AOKVQAMetric, VQAMetric
from vlc_mm.evaluation.retrieval import RetrievalMetric

__all__ = [
    'AOKVQAMetric',
    'CaptionMetric',
    'DumpPredictions',
    'GroundingMetric',
    'KiloGramMetric',
    'NLVRMetric',
    'PretrainingMetric',
    'RetrievalMetric',
    'SelfRetrievalMetric',
    'VQAMetric',
    'WinogroundMetric',
]
