"""Image-caption pairs for pretraining."""

import os
from collections import defaultdict

import numpy as np
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.readers import read_captions
from vlc_mm.errors import InputError

_DRAWS = 100


@DATASETS.register_module()
class ImageCaptionDataset(FileDataset):
    """One sample a caption, from COCO's captions JSON or from CSV, TSV or JSON Lines.

    Each sample also has a `false_text` for ITM: a caption of another image that is not also one
    of this image's. With `test_mode` it is always the same one.
    """

    def load_data_list(self) -> list[dict]:
        self.require_files()
        root = self.image_root
        records: list[dict] = [
            {'img_path': os.path.normpath(os.path.join(root, pair.image)), 'text': pair.text}
            for pair in read_captions(self.ann_file)
        ]
        if not records:
            raise InputError(f'{self.ann_file} holds no captions. Check that it is the right file.')
        if not any(os.path.isfile(record['img_path']) for record in records[:100]):
            raise self.missing(f'The image {records[0]["img_path"]} does not exist')
        captions: dict[str, list[str]] = defaultdict(list)
        for record in records:
            record['true_texts'] = captions[record['img_path']]
            record['true_texts'].append(record['text'])
        return records

    def prepare_data(self, idx: int) -> dict | None:
        record = self.get_data_info(idx)
        true_texts = record.pop('true_texts')
        generator = np.random.default_rng([1, idx]) if self.test_mode else np.random
        for _ in range(_DRAWS):
            other = self.get_data_info(int(generator.random() * len(self)))
            if other['text'] not in true_texts:
                record['false_text'] = other['text']
                break
        return self.pipeline(record)
