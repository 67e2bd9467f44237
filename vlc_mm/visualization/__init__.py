"""Draw predictions as images, and as the HTML report of a grounding run.

Nothing here runs a model: `vlc_mm.inference` and `vlc_mm.analysis` supply what is drawn.
"""

from vlc_mm.visualization.grounding import draw_groundings
from vlc_mm.visualization.hook import GroundingVisualizationHook

__all__ = ['GroundingVisualizationHook', 'draw_groundings']
