"""The benchmark's settings, and generated inputs of realistic sizes that need no download."""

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
CAPTION_LENGTHS = dict(enumerate([
    1, 77, 908, 3159, 4571, 4784, 3909, 2745, 1791, 1103, 669, 412, 282, 162, 116, 77, 53, 38, 36,
    25, 22, 16, 5, 10, 6, 5, 4, 3, 3, 1, 0, 2, 14,
], 8))  # fmt: skip
EXPRESSION_LENGTHS = dict(enumerate([
    797, 1209, 1314, 850, 570, 371, 228, 130, 81, 39, 27, 9, 11, 8, 5, 4, 2, 0, 1,
], 3)) | {29: 1}  # fmt: skip
_NUM_WORDS = 30522 - len(SPECIAL_TOKENS)


@dataclass(frozen=True)
class Setup:
    """The settings that all comparisons share.

    Attributes:
        device: Where the models run.
        dtype: The autocast dtype, or float32 for no autocast.
        folder: A temporary folder for generated files.
        batch: The number of image-text pairs in a batch.
        photos: A folder of real JPEGs for the loader's comparison. By default they are generated.
        compiled: Whether our pretraining model is compiled.
        arch: The encoder's size. Only a trial of the benchmark itself changes it.
        image_size: The side of the input images in pixels, likewise.
    """

    device: torch.device
    dtype: torch.dtype
    folder: Path
    batch: int
    photos: Path | None = None
    compiled: bool = False
    arch: str = 'base'
    image_size: int = 384

    def autocast(self) -> AbstractContextManager:
        """Return the autocast context for `dtype`."""
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, half)

    def load_config(self, name: str, **options: Any) -> Config:
        """Load a shipped config, with random weights and a generated vocabulary of BERT's size."""
        vocabulary = self.folder / 'vocab.txt'
        vocabulary.write_text('\n'.join([*SPECIAL_TOKENS, *(f'w{n}' for n in range(_NUM_WORDS))]))
        model = dict(init_cfg=None, tokenizer=str(vocabulary), backbone=dict(arch=self.arch))
        options = {'image_size': self.image_size, 'model': model, **options}
        return load_config(f'vlc_mm::vlc/{name}.py', options)

    def build_model(self, config: Config) -> Any:
        """Build the config's model on the device, with the same weights every time."""
        torch.manual_seed(0)
        return MODELS.build(config.model).to(self.device)

    def make_images(self, count: int, seed: int) -> Tensor:
        """Make random `(count, 3, H, W)` uint8 images on the CPU, as a loader gives them."""
        shape = (count, 3, self.image_size, self.image_size)
        generator = torch.Generator().manual_seed(seed)
        images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        return images.pin_memory() if self.device.type == 'cuda' else images


def make_texts(lengths: dict[int, int], count: int, seed: int | Sequence[int]) -> list[str]:
    """Make texts of random words, drawing their lengths in tokens from the histogram `lengths`."""
    rng = np.random.default_rng(seed)
    weights = np.array(list(lengths.values()))
    sizes = rng.choice([*lengths], count, p=weights / weights.sum())
    return [' '.join(f'w{n}' for n in rng.integers(_NUM_WORDS, size=size - 2)) for size in sizes]


def write_photos(folder: Path, count: int) -> None:
    """Write JPEGs like COCO's: 640 x 480, about 160 kB, with the falling spectrum of a photo."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    frequencies = np.hypot(np.fft.fftfreq(480)[:, None], np.fft.rfftfreq(640)) + 0.002
    for number in range(count):
        spectra = np.fft.rfft2(rng.normal(size=(4, 480, 640))) / frequencies**1.2
        light, *hues = np.fft.irfft2(spectra)
        planes = np.dstack([light + 0.3 * hue for hue in hues])
        pixels = (120 + 55 * (planes - planes.mean()) / planes.std()).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f'{number}.jpg', quality=89)
