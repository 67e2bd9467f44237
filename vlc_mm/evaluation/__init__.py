"""Metrics."""

from vlc_mm.evaluation.dump import DumpPredictions
from vlc_mm.evaluation.grounding import GroundingMetric
from vlc_mm.evaluation.pretraining import PretrainingMetric

__all__ = ['DumpPredictions', 'GroundingMetric', 'PretrainingMetric']
