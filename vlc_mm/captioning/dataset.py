"""Images with all their captions, and unlabelled images beside them."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmpretrain.registry import DATASETS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.captioning.vocabulary import caption_words
from vlc_mm.datasets.captions import ImageCaptionDataset
from vlc_mm.datasets.feature_store import FeatureStore
from vlc_mm.datasets.identity import digest
from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.folders import visible_files
from vlc_mm.datasets.readers.records import IMAGE_SUFFIXES
from vlc_mm.datasets.retrieval import ByImageDataset
from vlc_mm.errors import InputError


def _images_under(root: str) -> Iterator[str]:
    for folder, names in visible_files(root):
        for name in names:
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield os.path.normpath(os.path.join(folder, name))


@DATASETS.register_module()
class CaptioningDataset(ByImageDataset):
    """Takes `ImageCaptionDataset`'s files. A sample is an image, with its `gt_caption` list.

    `CaptioningHook` may set `stores`, which then replace the images by their features, and
    `partners`, from which each sample then draws an unlabelled image.

    Args:
        unlabelled: A folder of images. Those that `ann_file` names, in any split, are left out.
        train_file: The training captions, against which a test measures novelty.
    """

    def __init__(
        self,
        *args: Any,
        unlabelled: str | None = None,
        train_file: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.unlabelled, self.train_file = unlabelled, train_file
        self.unlabelled_paths: Any = ()
        self.stores: dict[bool, FeatureStore] = {}
        self.partners: np.ndarray | None = None
        super().__init__(*args, **{'exclude_held_out': False, **kwargs})

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        super().full_init()
        if self.train_file:
            known = ImageCaptionDataset(self.train_file, self.data_root, lazy_init=True)
            known.index = known.open_index()
            texts = (known.index[int(row)].text for row in np.flatnonzero(known.rows_of_split()))
            keys = {digest(' '.join(caption_words(text))) for text in texts}
            self._metainfo['training_captions'] = np.array(sorted(keys), dtype=np.uint64)

    def list_unlabelled(self) -> None:
        folder = os.path.join(self.data_root, os.path.expanduser(self.unlabelled or ''))
        names = {self.index[row].image for row in range(len(self.index))}
        labelled, paths = (
            [image_path(self.image_root, name) for name in names],
            [*_images_under(folder)],
        )
        # Following links is slow on a network disk, so only files that share a name are compared.
        shared = {*map(os.path.basename, labelled)} & {*map(os.path.basename, paths)}
        taken = {os.path.realpath(p) for p in labelled if os.path.basename(p) in shared}
        paths = [
            p
            for p in paths
            if os.path.basename(p) not in shared or os.path.realpath(p) not in taken
        ]
        if not paths:
            raise InputError(
                f'{folder} holds no unlabelled images. Set train_dataloader.dataset.unlabelled to '
                'a folder of images, or to None.'
            )
        # Reading a list of strings would make each worker copy its pages.
        self.unlabelled_paths = np.array([*map(os.fsencode, paths)])

    def count(self, unlabelled: bool) -> int:
        return len(self.unlabelled_paths) if unlabelled else len(self)

    def record(self, index: int, unlabelled: bool) -> dict:
        if unlabelled:
            return dict(img_path=os.fsdecode(self.unlabelled_paths[index]))
        return self.get_data_info(index)

    def seen(self, index: int, unlabelled: bool) -> Tensor:
        """The image's cached features, or else its pixels."""
        record = self.record(index, unlabelled)
        if store := self.stores.get(unlabelled):
            return store.read(index, record['img_path'])
        return self.pipeline(record)['inputs']

    def prepare_data(self, idx: int) -> dict:
        path, coco = self.get_data_info(idx)['img_path'], self.index.column('coco')[self.rows[idx]]
        image_id = int(coco) - 1 if coco else self.index[int(self.rows[idx])].image
        meta = dict(img_path=path, image_id=image_id, sample_idx=idx % len(self))
        seen = [self.seen(idx, False)]
        if self.partners is not None:
            partner = int(np.random.choice(self.partners[idx]))
            seen.append(self.seen(partner, True))
            meta['unlabelled_path'] = self.record(partner, True)['img_path']
        sample = DataSample(metainfo=meta, gt_caption=self.texts_of(idx))
        if self.stores:
            return dict(features=torch.stack(seen), data_samples=sample)
        return dict(inputs=seen if len(seen) > 1 else seen[0], data_samples=sample)
