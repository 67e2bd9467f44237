"""Caption datasets in which a sample is an image with all its captions, as retrieval needs."""

from collections import defaultdict
from typing import Any

import numpy as np
from mmengine.dataset import force_full_init
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.captions import ImageCaptionDataset


class ByImageDataset(ImageCaptionDataset):
    """One sample for each image, in the file's order, so `indices=N` keeps the first N images."""

    def _choose_sample_rows(self, selected: np.ndarray) -> np.ndarray:
        """Return the first selected row of each image, and remember the others for `get_texts`."""
        if self.false_texts:
            self.log_note(f'false_texts has no effect in {type(self).__name__}.')
        rows_by_image = defaultdict(list)
        for row in np.flatnonzero(selected).tolist():
            rows_by_image[self.index[row].image].append(row)
        self._caption_rows = {rows[0]: rows for rows in rows_by_image.values()}
        return np.array(list(self._caption_rows), dtype=np.uint32)

    @force_full_init
    def get_texts(self, idx: int) -> list[str]:
        """Return all the captions of image `idx`."""
        return [self.index[row].text for row in self._caption_rows[int(self.rows[idx])]]


@DATASETS.register_module()
class RetrievalDataset(ByImageDataset):
    """The images and captions that `RetrievalLoop` ranks, with one sample for each image.

    It reads the same formats and takes the same arguments as `ImageCaptionDataset`, but is always
    in `test_mode`. Images stay in the file's order, so `indices=N` keeps the first N images.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, 'test_mode': True})

    def prepare_data(self, idx: int) -> dict | None:
        """Run the pipeline on image `idx`, without drawing a false caption."""
        return self.pipeline(self.get_data_info(idx))
