"""A pipeline that reads an image's cached features in place of its pixels, for the stem cache."""

from collections.abc import Callable, Sequence

from mmcv.transforms import CenterCrop, LoadImageFromFile, Resize
from mmengine.dataset import Compose
from mmpretrain.datasets import PackInputs, ResizeEdge
from torch import Tensor

from vlc_mm.datasets.feature_store import FeatureStore
from vlc_mm.datasets.transforms import FlipWithText, LoadPhoto, StretchImage, mirror_pixels

# These give a photo the same pixels every time.
_DETERMINISTIC = (LoadPhoto, LoadImageFromFile, StretchImage, Resize, ResizeEdge, CenterCrop)


def find_uncacheable_transform(transforms: Sequence[Callable]) -> str | None:
    """Return the name of a transform that prevents caching a pipeline's images, or else None.

    A pipeline can be cached if it has only deterministic transforms and at most one `FlipWithText`,
    and ends by packing.
    """
    *earlier, last = transforms
    flips = [t for t in earlier if isinstance(t, FlipWithText)]
    others = [t for t in earlier if not isinstance(t, (*_DETERMINISTIC, FlipWithText))]
    if uncacheable := others + flips[1:]:
        return type(uncacheable[0]).__name__
    return None if isinstance(last, PackInputs) else type(last).__name__


class CachedPipeline:
    """Stands in for a cacheable pipeline, and draws the same random flips as it would.

    Call `add` before the first sample is read.

    Args:
        steps: The transforms of the pipeline that it replaces.
        image_size: The (height, width) that those give every image.
        patch_grid: The (rows, columns) of the features.
    """

    def __init__(
        self, steps: Sequence[Callable], image_size: tuple[int, int], patch_grid: tuple[int, int]
    ) -> None:
        self.steps = steps
        self.flip = next((t for t in steps if isinstance(t, FlipWithText)), None)
        self.image_size, self.patch_grid = image_size, patch_grid
        self._stores: dict[bool, dict[str, tuple[FeatureStore, int]]] = {}

    def load_pixels(self, record: dict, flipped: bool) -> Tensor:
        """Run the real pipeline, with or without the flip, and return the (3, H, W) image."""
        transforms = [t for t in self.steps if flipped or t is not self.flip]
        transforms = [mirror_pixels if t is self.flip else t for t in transforms]
        return Compose(transforms)(dict(record))['inputs']

    def add(self, flipped: bool, locations: dict[str, tuple[FeatureStore, int]]) -> None:
        """Say where the flipped or the unflipped images are: a store and a row for each path."""
        self._stores[flipped] = locations

    def __call__(self, record: dict) -> dict:
        """Return a packed sample, with the cached `features` in place of the pixels."""
        flipped = self.flip is not None and self.flip.should_flip(record['text'])
        store, row = self._stores[flipped][record['img_path']]
        features = store.read(row, record['img_path'])
        results = dict(record, img_shape=self.image_size)
        if 'height' in record:
            results['ori_shape'] = record['height'], record['width']
        if flipped:
            FlipWithText.mirror_labels(results, record.get('width', 0))
        packed = self.steps[-1](results)
        packed['data_samples'].set_metainfo({'patch_grid': self.patch_grid})
        return {**packed, 'features': features}
