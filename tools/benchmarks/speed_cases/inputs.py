"""Settings, and inputs of real sizes that need no download."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from PIL import Image
from torch import Tensor

from vlc_mm.apis import load_config
from vlc_mm.text.tokenizer import SPECIAL_TOKENS

# How many texts have each number of BERT's tokens, [CLS] and [SEP] included: the 25,009 captions of
# COCO's Karpathy test split (mean 13.8), and RefCOCO's 5,657 expressions of testA (mean 5.6).
CAPTIONS = dict(enumerate([
    1, 77, 908, 3159, 4571, 4784, 3909, 2745, 1791, 1103, 669, 412, 282, 162, 116, 77, 53, 38, 36,
    25, 22, 16, 5, 10, 6, 5, 4, 3, 3, 1, 0, 2, 14,
], 8))  # fmt: skip
EXPRESSIONS = dict(enumerate([
    797, 1209, 1314, 850, 570, 371, 228, 130, 81, 39, 27, 9, 11, 8, 5, 4, 2, 0, 1,
], 3)) | {29: 1}  # fmt: skip
_WORDS = 30522 - len(SPECIAL_TOKENS)


@dataclass(frozen=True)
class Setup:
    """`arch` and `side` are VLC-Base's at 384 pixels, except in a trial of the benchmark itself."""

    device: torch.device
    dtype: torch.dtype
    folder: Path
    batch: int
    photos: Path | None = None
    compiled: bool = False
    arch: str = 'base'
    side: int = 384

    def autocast(self) -> AbstractContextManager:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, half)

    def config(self, name: str, **options: Any) -> Config:
        vocabulary = self.folder / 'vocab.txt'
        vocabulary.write_text('\n'.join([*SPECIAL_TOKENS, *(f'w{n}' for n in range(_WORDS))]))
        model = dict(init_cfg=None, tokenizer=str(vocabulary), backbone=dict(arch=self.arch))
        options = {'image_size': self.side, 'model': model, **options}
        return load_config(f'vlc_mm::vlc/{name}.py', options)

    def model(self, config: Config) -> Any:
        torch.manual_seed(0)
        return MODELS.build(config.model).to(self.device)

    def pixels(self, count: int, seed: int) -> Tensor:
        """BGR bytes on the host, as a loader gives them."""
        shape, generator = (count, 3, self.side, self.side), torch.Generator().manual_seed(seed)
        images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        return images.pin_memory() if self.device.type == 'cuda' else images


def texts(lengths: dict[int, int], count: int, seed: int | Sequence[int]) -> list[str]:
    random, shares = np.random.default_rng(seed), np.array([*lengths.values()])
    drawn = random.choice([*lengths], count, p=shares / shares.sum())
    return [' '.join(f'w{n}' for n in random.integers(_WORDS, size=size - 2)) for size in drawn]


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of COCO's usual 640 x 480 and 160 kB, with the falling spectrum of a photo."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    frequencies = np.hypot(np.fft.fftfreq(480)[:, None], np.fft.rfftfreq(640)) + 0.002
    for number in range(count):
        spectra = np.fft.rfft2(random.normal(size=(4, 480, 640))) / frequencies**1.2
        light, *hues = np.fft.irfft2(spectra)
        planes = np.dstack([light + 0.3 * hue for hue in hues])
        pixels = (120 + 55 * (planes - planes.mean()) / planes.std()).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f'{number}.jpg', quality=89)
