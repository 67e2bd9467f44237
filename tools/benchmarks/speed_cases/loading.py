"""Loading a pretraining batch from JPEG files, in one process."""

import random
from typing import Any

import torch
from mmengine.dataset import default_collate
from mmpretrain.registry import DATASETS
from PIL import Image
from torchvision import transforms

from speed_cases.inputs import CAPTION_LENGTHS, Setup, make_texts, write_photos
from speed_cases.measuring import Candidate

PAIRS = 64


def make_candidates(setup: Setup) -> tuple[Candidate, Candidate]:
    """Return the baseline and ours, each of which loads one batch.

    The baseline uses torchvision, and loads a second, mismatched image for each pair. Ours is the
    shipped config's data set.
    """
    if (folder := setup.photos) is None:
        write_photos(folder := setup.folder / 'photos', 32)
    files = sorted(folder.absolute().glob('*.jpg'))[:PAIRS]
    if not files:
        raise SystemExit(f'{folder} holds no .jpg files. Give a folder of photos.')
    pairs = [
        (files[n % len(files)], text)
        for n, text in enumerate(make_texts(CAPTION_LENGTHS, PAIRS, 0))
    ]
    table = setup.folder / 'pairs.tsv'
    table.write_text('image\tcaption\n' + ''.join(f'{file}\t{text}\n' for file, text in pairs))

    prepare = transforms.Compose([
        transforms.Resize(setup.image_size, transforms.InterpolationMode.BICUBIC),
        transforms.RandomCrop(setup.image_size),
        transforms.RandAugment(2, 9),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ])  # fmt: skip

    def load_baseline_batch(_: int) -> Any:
        def load(file: Any) -> torch.Tensor:
            return prepare(Image.open(file).convert('RGB'))

        samples = [(load(file), load(random.choice(files)), text) for file, text in pairs]
        return torch.utils.data.default_collate(samples)

    shipped = setup.load_config('vlc_base_pretrain').train_dataloader.dataset
    shipped.pipeline[3].hparams.prob = 1.0  # As much work as torchvision's, which never skips.
    overrides = dict(ann_file=str(table), data_root='', data_prefix='', exclude_held_out=False)
    data = DATASETS.build({**shipped, **overrides})
    ours = Candidate(lambda _: default_collate([data[n] for n in range(PAIRS)]))
    return Candidate(load_baseline_batch), ours
