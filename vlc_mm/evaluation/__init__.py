"""Metrics."""

from vlc_mm.evaluation.dump import DumpPredictions
from vlc_mm.evaluation.grounding import GroundingMetric
from vlc_mm.evaluation.matching import KiloGramMetric, WinogroundMetric
from vlc_mm.evaluation.nlvr import NLVRMetric
from vlc_mm.evaluation.pretraining import PretrainingMetric
from vlc_mm.evaluation.questions import AOKVQAMetric, VQAMetric
from vlc_mm.evaluation.retrieval import RetrievalMetric

__all__ = [
    'AOKVQAMetric',
    'DumpPredictions',
    'GroundingMetric',
    'KiloGramMetric',
    'NLVRMetric',
    'PretrainingMetric',
    'RetrievalMetric',
    'VQAMetric',
    'WinogroundMetric',
]
