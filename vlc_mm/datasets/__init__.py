"""Data sets, their readers, and transforms."""

from vlc_mm.datasets.captions import ImageCaptionDataset
from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.datasets.refcoco import RefCOCOGrounding
from vlc_mm.datasets.transforms import (
    CropAroundTargets,
    FlipWithText,
    LoadPhoto,
    PackGroundingInputs,
    StretchImage,
)

__all__ = [
    'CropAroundTargets',
    'FlipWithText',
    'GroundingDataset',
    'ImageCaptionDataset',
    'LoadPhoto',
    'PackGroundingInputs',
    'RefCOCOGrounding',
    'StretchImage',
]
