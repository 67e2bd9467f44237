"""The captioner's dataset: images with all their captions, and optionally unlabeled images."""

import os
from typing import Any

import numpy as np
import torch
from mmpretrain.registry import DATASETS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.captioning.vocabulary import split_caption
from vlc_mm.datasets.captions import ImageCaptionDataset
from vlc_mm.datasets.feature_store import FeatureStore
from vlc_mm.datasets.identity import digest
from vlc_mm.datasets.images import IMAGE_SUFFIXES, image_path
from vlc_mm.datasets.retrieval import ByImageDataset
from vlc_mm.errors import InputError
from vlc_mm.files import list_files


def _exclude_files(paths: list[str], excluded: list[str]) -> list[str]:
    """Drop the `paths` that are among `excluded`, also through symbolic links.

    Following links is slow on a network disk, so only files that share a name are compared.
    """
    basename, realpath = os.path.basename, os.path.realpath
    shared_names = set(map(basename, excluded)) & set(map(basename, paths))
    targets = {realpath(path) for path in excluded if basename(path) in shared_names}
    return [p for p in paths if basename(p) not in shared_names or realpath(p) not in targets]


@DATASETS.register_module()
class CaptioningDataset(ByImageDataset):
    """A dataset in which a sample is one image with all its captions.

    It reads the same files as `ImageCaptionDataset`.

    Args:
        *args: The arguments of `ImageCaptionDataset`.
        unlabelled: A folder of unlabeled images, relative to `data_root`. Only the last training
            stage, 'reinforce', uses them. Images that appear in any split of `ann_file` are
            excluded. Keep any other test images out of the folder yourself.
        train_file: The annotation file of the training captions. `CaptionMetric` uses it to count
            the generated captions that are not in the training set.
        **kwargs: The keyword arguments of `ImageCaptionDataset`.

    Attributes:
        feature_stores: Cached features, which replace the images. The key is False for the labeled
            images and True for the unlabeled images. `CaptioningHook` fills this attribute.
        negatives: For each sample, the indices of K similar unlabeled images, with shape
            `(len(self), K)`. One of the K is chosen at random each time the sample is loaded.
            `CaptioningHook` fills this attribute.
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
        self.feature_stores: dict[bool, FeatureStore] = {}
        self.negatives: np.ndarray | None = None
        super().__init__(*args, **{'exclude_held_out': False, **kwargs})

    def full_init(self) -> None:
        """Load the annotations, and put digests of `train_file`'s captions in the metainfo."""
        if self._fully_initialized:
            return
        super().full_init()
        if self.train_file:
            train = ImageCaptionDataset(
                self.train_file, self.data_root, format=self.format, lazy_init=True
            )
            if train.ann_file == self.ann_file:  # Held-out photos' captions were not trained on.
                train.split_selector.val_ratio = self.split_selector.val_ratio
                train.data_prefix = self.data_prefix
            train.index = train.open_index()
            rows = np.flatnonzero(train.mask_split_rows(log=False))
            texts = (train.index[int(row)].text for row in rows)
            digests = {digest(' '.join(split_caption(text))) for text in texts}
            self._metainfo['training_captions'] = np.array(sorted(digests), dtype=np.uint64)

    def scan_unlabelled(self) -> None:
        """Fill `unlabelled_paths` with the images under `unlabelled` that have no annotation."""
        root = os.path.join(self.data_root, os.path.expanduser(self.unlabelled or ''))
        paths = [os.path.normpath(path) for path in list_files(root, IMAGE_SUFFIXES)]
        labelled = {self.index[row].image for row in range(len(self.index))}
        paths = _exclude_files(paths, [image_path(self.image_root, name) for name in labelled])
        if not paths:
            raise InputError(
                f'{root} holds no unlabelled images. Set train_dataloader.dataset.unlabelled to '
                'a folder of images, or to None.'
            )
        # Unlike a list of strings, an array is not copied into each worker that reads it.
        self.unlabelled_paths = np.array([os.fsencode(path) for path in paths])

    def count_images(self, unlabelled: bool) -> int:
        """Return the number of labeled or unlabeled images."""
        return len(self.unlabelled_paths) if unlabelled else len(self)

    def get_info(self, index: int, unlabelled: bool) -> dict:
        """Return the pipeline's input, with its `img_path`, for a labeled or unlabeled image."""
        if unlabelled:
            return dict(img_path=os.fsdecode(self.unlabelled_paths[index]))
        return self.get_data_info(index)

    def load_input(self, index: int, unlabelled: bool) -> Tensor:
        """Load an image's cached features `(P, C)`, or without a cache its pixels `(3, H, W)`."""
        info = self.get_info(index, unlabelled)
        if store := self.feature_stores.get(unlabelled):
            return store.read(index, info['img_path'])
        return self.pipeline(info)['inputs']

    def prepare_data(self, idx: int) -> dict:
        """Load one labeled image, and one of its `negatives` if they have been mined.

        Returns:
            A dict with `data_samples`, whose `gt_caption` lists the captions, and the images. They
            are either cached `features` `(1 or 2, P, C)`, or `inputs`: one image `(3, H, W)` or a
            list of two. The labeled image comes first.
        """
        path = self.get_data_info(idx)['img_path']
        row = int(self.rows[idx])
        coco = self.index.column('coco')[row]  # The COCO id plus 1, or 0 if there is none.
        image_id = int(coco) - 1 if coco else self.index[row].image
        metainfo = dict(img_path=path, image_id=image_id, sample_idx=idx % len(self))
        inputs = [self.load_input(idx, unlabelled=False)]
        if self.negatives is not None:
            negative = int(np.random.choice(self.negatives[idx]))
            inputs.append(self.load_input(negative, unlabelled=True))
            metainfo['unlabelled_path'] = self.get_info(negative, unlabelled=True)['img_path']
        sample = DataSample(metainfo=metainfo, gt_caption=self.get_texts(idx))
        if self.feature_stores:
            return dict(features=torch.stack(inputs), data_samples=sample)
        return dict(inputs=inputs if len(inputs) > 1 else inputs[0], data_samples=sample)
