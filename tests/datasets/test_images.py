import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support import write_lines
from vlc_mm import InputError
from vlc_mm.datasets import GroundingDataset, images, pixels
from vlc_mm.datasets.images import read_bgr, read_upright_size
from vlc_mm.errors import UnreadableImageError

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
    rgb = read_bgr(str(path))[..., ::-1].astype(int)
    assert rgb.shape == (8, 16, 3)
    assert np.abs(rgb - expected).max() <= 3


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
    bgr = data[0]['img']
    assert bgr.shape[:2] == read_upright_size(str(path)) == seen.size[::-1]
    assert data[0]['gt_bboxes'].tolist() == [[left, top, right, bottom]]
    assert bgr[top:bottom, left:right].mean() > 240


def test_damaged_metadata_does_not_spoil_a_photo(tmp_path):
    flat('L', 90).save(tmp_path / 'a.jpg', exif=b'Exif\0\0nonsense')
    assert read_bgr(str(tmp_path / 'a.jpg')).mean() == 90


@pytest.mark.filterwarnings('ignore:Image size')
@pytest.mark.parametrize(
    ('size', 'limit'),
    [((18_000, 14_000), '250,000,000'), ((90_000, 90_000), '250,000,000'), ((2, 201), '100 to 1')],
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


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ('values', 'suffix'),
    [
        *(((RAMP << (bits - 8)).astype(np.uint16), 'png') for bits in (8, 10, 12, 14, 16)),
        ((RAMP << 4).astype(np.int32), 'tiff'),
        *(((RAMP * (white / 255)).astype(np.float32), 'tiff') for white in (1, 1.04, 255, 4000)),
        (np.where(RAMP, RAMP / 255, np.nan).astype(np.float32), 'tiff'),
    ],
)
def test_a_ramp_runs_from_black_to_white_at_any_depth(tmp_path, values, suffix):
    Image.fromarray(values).save(tmp_path / f'a.{suffix}')
    assert (read_bgr(str(tmp_path / f'a.{suffix}'))[..., 0] == RAMP).all()


def test_colour_with_12_bits_stored_in_16_gives_a_warning(tmp_path, recwarn):
    for bits in (16, 12):
        colour = np.dstack([RAMP << (bits - 8)] * 3).astype(np.uint16)
        cv2.imwrite(str(tmp_path / f'{bits}.png'), colour)
        read_bgr(str(tmp_path / f'{bits}.png'))
    [warning] = recwarn
    assert '12.png is nearly black' in str(warning.message)


@pytest.mark.parametrize('mode', ['RGB', 'RGBA', 'P', 'I;16'])
def test_strips_give_the_same_pixels_as_the_whole(tmp_path, monkeypatch, mode):
    noise = np.random.randint(0, 256, (37, 22, 4), dtype=np.uint8)
    deep = Image.fromarray(
        noise[..., 0].astype(np.uint16) * np.arange(37, dtype=np.uint16)[:, None]
    )
    image = deep if mode == 'I;16' else Image.fromarray(noise).convert(mode)
    whole = pixels.convert_to_rgb(image)
    monkeypatch.setattr(pixels, '_STRIP_PIXELS', 110)
    for reduction in (1, 4):
        result = pixels.to_bgr_array(pixels.convert_to_rgb(image, reduction))
        assert np.array_equal(result[..., ::-1], np.asarray(whole.reduce(reduction)))


def find_white(image):
    """The xyxy box of the white pixels of a (3, H, W) tensor, in fractions of the image."""
    rows, columns = np.nonzero(image[0].numpy() > 128)
    corners = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    return np.divide(corners, [*image.shape[:0:-1]] * 2)


@pytest.mark.slow
@pytest.mark.filterwarnings('error::PIL.Image.DecompressionBombWarning')
def test_a_200_megapixel_photo_is_trained_on_in_its_own_pixels(tmp_path):
    stored, exif = Image.new('L', (16_320, 12_240)), Image.Exif()
    stored.paste(255, (2000, 3000, 8000, 6000))
    exif[274] = 6
    stored.save(tmp_path / 'a.jpg', exif=exif)
    box = [12_240 - 6000, 2000, 3000, 6000]
    file = write_lines(tmp_path / 'a.jsonl', [dict(image='a.jpg', text='white', bbox=box)])
    load, stretch = dict(type='LoadPhoto'), dict(type='StretchImage', size=200)
    pack = dict(type='PackGroundingInputs')
    sample = GroundingDataset(file, pipeline=[load, stretch, pack])[0]['data_samples']
    assert sample.ori_shape == (16_320, 12_240)
    assert sample.gt_bboxes.tolist() == [[6240, 2000, 9240, 8000]]
    flip, crop = dict(type='FlipWithText', prob=1), dict(type='CropAroundTargets', prob=1)
    resize = dict(type='Resize', scale=(200, 200))
    packed = GroundingDataset(file, pipeline=[load, flip, crop, resize, pack])[0]
    sample = packed['data_samples']
    fractions = np.divide(sample.gt_bboxes[0].tolist(), sample.ori_shape[::-1] * 2)
    assert fractions == pytest.approx(find_white(packed['inputs']), abs=0.01)
    assert Image.MAX_IMAGE_PIXELS < 100_000_000


def test_only_a_large_photo_is_blamed_for_a_lack_of_memory(tmp_path, monkeypatch):
    def run_out(_):
        raise MemoryError

    monkeypatch.setattr(images, 'to_bgr_array', run_out)
    for side in (64, 4100):
        Image.new('L', (side, side)).save(tmp_path / f'{side}.jpg')
    with pytest.raises(MemoryError):
        read_bgr(str(tmp_path / '64.jpg'))
    with pytest.raises(
        UnreadableImageError, match=r'4100\.jpg is .* too large for the free memory'
    ):
        read_bgr(str(tmp_path / '4100.jpg'))
