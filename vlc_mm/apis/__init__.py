"""Python functions for training, evaluation, inference, conversion and figures."""

import vlc_mm.registry  # noqa: F401
from vlc_mm.analysis.figures import draw_clusters, draw_push, draw_reconstruction, draw_words
from vlc_mm.analysis.noun_similarity import draw_nouns
from vlc_mm.analysis.report import write_report
from vlc_mm.checkpoints.build import load_model
from vlc_mm.export import export_onnx
from vlc_mm.export.weights import convert
from vlc_mm.inference.predictor import Predictor
from vlc_mm.training.configs import load_config
from vlc_mm.training.runs import train
from vlc_mm.training.testing import evaluate

__all__ = [
    'Predictor',
    'convert',
    'draw_clusters',
    'draw_nouns',
    'draw_push',
    'draw_reconstruction',
    'draw_words',
    'evaluate',
    'export_onnx',
    'load_config',
    'load_model',
    'train',
    'write_report',
]
