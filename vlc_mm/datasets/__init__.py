"""Datasets and transforms.

- `formats/` has one module for each annotation format, and `annotations/` the code that runs them.
- A dataset turns a format's records into samples. Captions go through the on-disk `index` first.
- `transforms` and `quick_transforms` are for pipelines, and `scenes/` generates synthetic data.
"""

from vlc_mm.datasets.captions import ImageCaptionDataset
from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.datasets.matching import KiloGramDataset, WinogroundDataset
from vlc_mm.datasets.mmdet_refcoco import MMDetGrounding
from vlc_mm.datasets.nlvr import NLVRDataset
from vlc_mm.datasets.questions import PackQuestionInputs, VQADataset
from vlc_mm.datasets.quick_transforms import (
    QuickAutoContrast,
    QuickContrast,
    QuickEqualize,
    QuickRandAugment,
    QuickRandomErasing,
    QuickRandomResizedCrop,
    QuickResizeEdge,
)
from vlc_mm.datasets.refcoco import RefCOCOGrounding
from vlc_mm.datasets.retrieval import RetrievalDataset
from vlc_mm.datasets.transforms import (
    CropAroundTargets,
    FlipWithText,
    LoadPhoto,
    PackGroundingInputs,
    ResizeToPatches,
    StretchImage,
)
from vlc_mm.lazy import lazy_exports

# Released under this name. `vlc_mm.captioning` imports this package, so the import is lazy.
__getattr__ = lazy_exports(__name__, CaptioningDataset='captioning.dataset')
