"""Pure tensor functions. Boxes are xyxy, and sizes are (height, width)."""

from vlc_mm.ops.affinity import cosine_affinity, overlap_targets
from vlc_mm.ops.decoding import decode_boxes, decode_masks

__all__ = ['cosine_affinity', 'decode_boxes', 'decode_masks', 'overlap_targets']
