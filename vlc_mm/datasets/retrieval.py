"""A gallery: each image once, with all of its captions."""

from typing import Any

import numpy as np
from mmengine.dataset import force_full_init
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.captions import ImageCaptionDataset


class ByImageDataset(ImageCaptionDataset):
    """A sample is an image, in the file's order, so `indices=N` keeps the first N images."""

    def select_rows(self) -> None:
        rows, by_image = self.rows_of_split(), dict[str, list[int]]()
        if self.exclude_held_out and not self.test_mode:
            rows = self._without_held_out(rows)
        for row in np.flatnonzero(rows).tolist():
            by_image.setdefault(self.index[row].image, []).append(row)
        self._rows_from = {own[0]: own for own in by_image.values()}
        self.rows = np.array([*self._rows_from], dtype=np.uint32)
        if self._indices is not None:
            self.rows = self._subset(self._indices)
        self._fully_initialized = True

    @force_full_init
    def texts_of(self, idx: int) -> list[str]:
        return [self.index[row].text for row in self._rows_from[int(self.rows[idx])]]


@DATASETS.register_module()
class RetrievalDataset(ByImageDataset):
    """Takes `ImageCaptionDataset`'s files and arguments, for `RetrievalLoop`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, 'test_mode': True})

    def prepare_data(self, idx: int) -> dict | None:
        return self.pipeline(self.get_data_info(idx))
