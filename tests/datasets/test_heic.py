"""sideways.heic was drawn for these tests: 96 x 64, orange with a white bar, and orientation 6."""

import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import write_lines
from vlc_mm import InputError, Predictor
from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset, images
from vlc_mm.datasets.images import read_bgr, read_photo, read_upright_size, verify_image
from vlc_mm.datasets.pixels import convert_to_rgb

HEIC = Path(__file__).with_name('sideways.heic')


def test_it_is_upright_and_pillow_is_left_alone(tmp_path):
    shutil.copy(HEIC, tmp_path / 'misnamed.jpg')
    rows = [dict(image='misnamed.jpg', text='white', bbox=[48, 16, 16, 32])]
    file = write_lines(tmp_path / 'a.jsonl', rows)
    bgr = GroundingDataset(file, pipeline=[dict(type='LoadPhoto')])[0]['img']
    assert bgr.shape[:2] == read_upright_size(str(HEIC)) == (96, 64)
    assert bgr[16:48, 48:].mean() > 240 and bgr[80, 20] == pytest.approx([10, 120, 250], abs=5)
    assert np.array_equal(bgr, read_bgr('in a shard', stored=HEIC.read_bytes()))
    assert verify_image(str(HEIC), (96, 64))
    assert '.heic' not in Image.registered_extensions()


def test_folders_include_it(desk):
    Path('phone').mkdir()
    shutil.copy(HEIC, 'phone/IMG_1.HEIC')
    [result] = Predictor('grounding.pth').ground('phone', 'the red circle')
    assert result.mask.shape == (96, 64)
    Path('phone/IMG_1.txt').write_text('a white square')
    data = ImageCaptionDataset('phone', pipeline=[dict(type='LoadPhoto')])
    assert data[0]['img'].shape == (96, 64, 3)


@pytest.mark.parametrize('length', [20, 200, 500])
def test_a_damaged_file_gives_one_line(length):
    with pytest.raises(InputError, match=r'^The image a\.heic cannot be decoded .*records\.$'):
        read_bgr('a.heic', stored=HEIC.read_bytes()[:length])


def test_the_size_limits_apply(monkeypatch):
    stated, huge = (struct.pack('>II', *size) for size in ((96, 64), (18_000, 14_000)))
    with pytest.raises(InputError, match='above the limit of 250,000,000'):
        read_bgr('a.heic', stored=HEIC.read_bytes().replace(stated, huge))
    monkeypatch.setattr(images, '_MAX_FULL_SIZE_PIXELS', 1000)
    pixels, size = read_photo(str(HEIC))
    assert (pixels.shape, size) == ((24, 16, 3), (96, 64))


def test_premultiplied_alpha_and_deep_grey_as_its_decoder_gives_them():
    assert convert_to_rgb(Image.new('RGBa', (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    dark = Image.fromarray(np.full((2, 2), 10 << 8, np.uint16))
    dark.format = 'HEIF'
    assert convert_to_rgb(dark).getpixel((0, 0)) == (10, 10, 10)


def test_a_missing_decoder_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, 'pi_heif', None)
    with pytest.raises(InputError, match='pip install pi-heif'):
        read_bgr(str(HEIC))
