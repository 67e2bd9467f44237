"""Tensor functions that know nothing of OpenMMLab: attention, patches, masking and box decoding.

Throughout the package, boxes are xyxy, and sizes are (height, width). In shapes, B is the batch
size, T counts text tokens, P counts patches, L counts both, and D is the size of a hidden state.
"""

from vlc_mm.ops.affinity import cosine_affinity, overlap_targets
from vlc_mm.ops.decoding import decode_boxes, decode_masks
from vlc_mm.ops.instances import decode_instances

__all__ = ['cosine_affinity', 'decode_boxes', 'decode_instances', 'decode_masks', 'overlap_targets']
