"""A pipeline that reads a photo's cached features in place of its pixels."""

from collections.abc import Callable, Sequence

from mmcv.transforms import CenterCrop, LoadImageFromFile, Resize
from mmengine.dataset import Compose
from mmpretrain.datasets import PackInputs, ResizeEdge
from torch import Tensor

from vlc_mm.datasets.feature_store import FeatureStore
from vlc_mm.datasets.transforms import FlipWithText, LoadPhoto, StretchImage, mirror_pixels

# These give a photo the same pixels every time.
_FIXED_STEPS = (LoadPhoto, LoadImageFromFile, StretchImage, Resize, ResizeEdge, CenterCrop)


def uncacheable_step(steps: Sequence[Callable]) -> str | None:
    """The name of a step that keeps this pipeline's photos from being cached, or None."""
    *earlier, last = steps
    flips = [step for step in earlier if isinstance(step, FlipWithText)]
    others = [step for step in earlier if not isinstance(step, (*_FIXED_STEPS, FlipWithText))]
    others += flips[1:] + [last] * (not isinstance(last, PackInputs))
    return type(others[0]).__name__ if others else None


class CachedPipeline:
    """Stands in for `steps`, of which `uncacheable_step` found none.

    It draws the same flips as they would. Its user calls `add` before the first sample is read.

    Args:
        image_size: The (height, width) that the steps give every photo.
        patch_grid: The (rows, columns) of the features.
    """

    def __init__(
        self, steps: Sequence[Callable], image_size: tuple[int, int], patch_grid: tuple[int, int]
    ) -> None:
        self.steps = steps
        self.flip = next((step for step in steps if isinstance(step, FlipWithText)), None)
        self.image_size, self.patch_grid = image_size, patch_grid
        self._stores: dict[bool, tuple[FeatureStore, dict[str, int]]] = {}

    def pixels(self, record: dict, flipped: bool) -> Tensor:
        """The photo `(3, H, W)` as the steps give it, with or without the flip."""
        steps = [mirror_pixels if step is self.flip else step for step in self.steps]
        steps = [step for step in steps if flipped or step is not mirror_pixels]
        return Compose(steps)(dict(record))['inputs']

    def add(self, flipped: bool, store: FeatureStore, paths: Sequence[str]) -> None:
        """Row i of `store` holds the features of `paths[i]`."""
        self._stores[flipped] = store, {path: row for row, path in enumerate(paths)}

    def __call__(self, record: dict) -> dict:
        """A packed sample, with `features` where the steps would give `inputs`."""
        flipped = self.flip is not None and self.flip.draws_flip(record['text'])
        store, rows = self._stores[flipped]
        features = store.read(rows[record['img_path']], record['img_path'])
        results = dict(record, img_shape=self.image_size)
        if 'height' in record:
            results['ori_shape'] = record['height'], record['width']
        if flipped:
            FlipWithText.mirror_labels(results, record.get('width', 0))
        packed = self.steps[-1](results)
        packed['data_samples'].set_metainfo({'patch_grid': self.patch_grid})
        return {**packed, 'features': features}
