import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support import write_lines
from vlc_mm import InputError
from vlc_mm.datasets import GroundingDataset
from vlc_mm.datasets.images import read_bgr, read_upright_size

ORANGE = (250, 120, 10)


def flat(mode, colour):
    return Image.new(mode, (16, 8), colour)


def see_through_palette():
    image = flat('RGB', ORANGE).quantize()
    image.info['transparency'] = 0
    return image


@pytest.mark.parametrize(
    ('image', 'suffix', 'expected'),
    [
        (flat('L', 90), 'jpg', (90, 90, 90)),
        (flat('1', 1), 'png', (255, 255, 255)),
        (flat('RGB', ORANGE).quantize(), 'gif', ORANGE),
        (see_through_palette(), 'png', (255, 255, 255)),
        (flat('CMYK', (5, 135, 245, 0)), 'jpg', ORANGE),
        (flat('RGBA', (0, 0, 0, 0)), 'png', (255, 255, 255)),
        (flat('RGBA', (255, 0, 0, 128)), 'png', (255, 127, 127)),
        (flat('LA', (90, 255)), 'png', (90, 90, 90)),
        (flat('I;16', 90 * 257), 'png', (90, 90, 90)),
        (flat('I;16B', 90 * 257), 'tiff', (90, 90, 90)),
        (flat('I', 90), 'tiff', (90, 90, 90)),
        (flat('F', 0.5), 'tiff', (128, 128, 128)),
        (flat('RGB', ORANGE), 'webp', ORANGE),
    ],
    ids=lambda value: getattr(value, 'mode', None),
)
def test_every_kind_of_pixel_gives_its_colour(tmp_path, image, suffix, expected):
    image.save(tmp_path / f'a.{suffix}')
    path = (tmp_path / f'a.{suffix}').rename(tmp_path / 'misnamed.jpg')
    pixels = read_bgr(str(path))[..., ::-1].astype(int)
    assert pixels.shape == (8, 16, 3)
    assert np.abs(pixels - expected).max() <= 3


@pytest.mark.slow
@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tiff'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_a_box_stays_on_its_object_in_every_orientation(tmp_path, orientation, suffix):
    path, exif = tmp_path / f'a.{suffix}', Image.Exif()
    exif[274] = orientation
    stored = Image.new('RGB', (64, 32))
    stored.paste('white', (8, 0, 24, 8))
    stored.save(path, exif=exif, quality=100)
    seen = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))).convert('L')
    left, top, right, bottom = seen.point(lambda value: 255 * (value > 128)).getbbox()
    rows = [dict(image=path.name, text='white', bbox=[left, top, right - left, bottom - top])]
    data = GroundingDataset(
        write_lines(tmp_path / 'a.jsonl', rows), pipeline=[dict(type='LoadPhoto')]
    )
    pixels = data[0]['img']
    assert pixels.shape[:2] == read_upright_size(str(path)) == seen.size[::-1]
    assert data[0]['gt_bboxes'].tolist() == [[left, top, right, bottom]]
    assert pixels[top:bottom, left:right].mean() > 240


def test_damaged_metadata_does_not_spoil_a_photo(tmp_path):
    flat('L', 90).save(tmp_path / 'a.jpg', exif=b'Exif\0\0nonsense')
    assert read_bgr(str(tmp_path / 'a.jpg')).mean() == 90


@pytest.mark.filterwarnings('ignore:Image size')
@pytest.mark.parametrize(
    ('size', 'limit'),
    [((12_000, 9_000), '100,000,000'), ((90_000, 90_000), '100,000,000'), ((2, 201), '100 to 1')],
)
def test_extreme_sizes_are_refused_from_the_header(tmp_path, size, limit):
    def chunk(content):
        return (
            struct.pack('>I', len(content) - 4) + content + struct.pack('>I', zlib.crc32(content))
        )

    header = chunk(b'IHDR' + struct.pack('>IIBBBBB', *size, 8, 2, 0, 0, 0))
    (tmp_path / 'a.png').write_bytes(b'\x89PNG\r\n\x1a\n' + header + chunk(b'IDAT'))
    with pytest.raises(InputError, match=f'a.png is .*above the limit of {limit}'):
        read_bgr(str(tmp_path / 'a.png'))
