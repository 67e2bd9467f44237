"""Pictures of predictions."""

from vlc_mm.visualization.grounding import draw_groundings
from vlc_mm.visualization.hook import GroundingVisualizationHook

__all__ = ['GroundingVisualizationHook', 'draw_groundings']
