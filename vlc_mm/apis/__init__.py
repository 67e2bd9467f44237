"""What the commands do, callable from Python."""

import vlc_mm.registry  # noqa: F401
from vlc_mm.apis.analysis.nouns import draw_nouns
from vlc_mm.apis.analysis.pictures import draw_clusters, draw_push, draw_reconstruction, draw_words
from vlc_mm.apis.configs import load_config
from vlc_mm.apis.conversion import convert
from vlc_mm.apis.export import export_onnx
from vlc_mm.apis.inference.predictor import Predictor
from vlc_mm.apis.models import load_model
from vlc_mm.apis.report import write_report
from vlc_mm.apis.runs import evaluate, train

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
