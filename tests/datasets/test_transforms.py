import mmcv
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from PIL import Image

from vlc_mm import InputError
from vlc_mm.datasets import (
    CropAroundTargets,
    FlipWithText,
    LoadPhoto,
    PackGroundingInputs,
    StretchImage,
)


def record(text='left dog and cat', box=(5, 8, 20, 25)):
    image = np.zeros((40, 60, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    boxes = np.array([box], np.float32)
    return dict(img=image, text=text, gt_bboxes=boxes, phrase_bboxes=boxes, phrase_spans=[[5, 8]])


@given(seed=st.integers(0, 10**6), left=st.integers(0, 45), top=st.integers(0, 23))
def test_boxes_and_words_follow_the_pixels(seed, left, top):
    np.random.seed(seed)
    steps = Compose([LoadPhoto(), CropAroundTargets(1.0, 0.4), FlipWithText()])
    before = record(box=(left, top, left + 15, top + 17))
    before['img'][:, :, 0] = np.arange(60)
    result = steps(before)
    ys, xs = result['img'][:, :, 1].nonzero()
    assert len(ys) == 15 * 17
    for key in ('gt_bboxes', 'phrase_bboxes'):
        assert result[key].tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]
    flipped = result['img'][0, 0, 0] > result['img'][0, -1, 0]
    assert result['text'] == ('right dog and cat' if flipped else 'left dog and cat')
    assert result['text'][slice(*result['phrase_spans'][0])] == 'dog'
    assert result['ori_shape'] == result['img'].shape[:2]


def test_a_text_that_cannot_be_mirrored_is_not_flipped():
    result = FlipWithText(1.0)(LoadPhoto()(record("dog at 9 o'clock")))
    assert result['gt_bboxes'].tolist() == [[5, 8, 20, 25]]


@pytest.mark.parametrize('resize', [StretchImage((16, 32)), mmcv.Resize((32, 16))])
def test_packed_boxes_are_in_the_original_pixels(resize):
    packed = Compose([LoadPhoto(), resize, PackGroundingInputs()])(record())
    assert packed['inputs'].shape == (3, 16, 32)
    np.testing.assert_allclose(packed['data_samples'].gt_bboxes, [[5, 8, 20, 25]], rtol=1e-6)
    with pytest.raises(InputError, match='follows a resize'):
        Compose([LoadPhoto(), resize, FlipWithText(1.0)])(record())


@pytest.mark.parametrize('mode', ['RGB', 'L', 'P', 'RGBA', 'I;16', 'turned'])
def test_loading_equals_mmcv(tmp_path, mode):
    pixels = np.random.randint(0, 256, (6, 9, 3), dtype=np.uint8)
    image, exif = Image.fromarray(pixels), Image.Exif()
    if mode == 'turned':
        exif[274] = 6
    elif mode == 'I;16':
        image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
    else:
        image = image.convert(mode)
    path = str(tmp_path / 'photo.png')
    image.save(path, exif=exif)
    assert np.array_equal(LoadPhoto()(dict(img_path=path))['img'], mmcv.imread(path))
    as_annotated = LoadPhoto()(dict(img_path=path, height=6, width=9))
    assert as_annotated['ori_shape'] == (6, 9)


def test_bad_photos_are_named(tmp_path):
    path = tmp_path / 'photo.jpg'
    with pytest.raises(InputError, match=r'photo\.jpg does not exist'):
        LoadPhoto()(dict(img_path=str(path)))
    Image.effect_noise((64, 48), 50).save(path)
    with pytest.raises(InputError, match='is 64 x 48, but was annotated at 640 x 480'):
        LoadPhoto()(dict(img_path=str(path), height=480, width=640))
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(InputError, match=r'photo\.jpg cannot be decoded'):
        LoadPhoto()(dict(img_path=str(path)))
