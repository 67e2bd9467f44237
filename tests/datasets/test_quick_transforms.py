import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.registry import TRANSFORMS
from PIL import Image

from vlc_mm.apis import load_config
from vlc_mm.datasets import LoadPhoto


def both(name, image, **options):
    for kind in (f'Quick{name}', name):
        np.random.seed(1)
        yield TRANSFORMS.build(dict(type=kind, **options))({'img': image}), np.random.rand()


@given(
    name=st.sampled_from(['AutoContrast', 'Equalize', 'Contrast']),
    limits=st.lists(st.integers(0, 255), min_size=2, max_size=2).map(sorted),
    side=st.sampled_from([1, 9, 70]),
    prob=st.sampled_from([0.0, 1.0, 1.0, 1.0]),
    magnitude=st.floats(0, 0.9),
)
def test_colour_steps_give_mmpretrains_bytes(name, limits, side, prob, magnitude):
    shares = np.random.default_rng(side).random((side, 2 * side, 3)) ** [1, 3, 0.3]
    image = (limits[0] + shares * (limits[1] - limits[0])).astype(np.uint8)[:, ::2]
    options = dict(magnitude=magnitude) if name == 'Contrast' else {}
    (ours, next_draw), (theirs, their_draw) = both(name, image, prob=prob, **options)
    assert np.array_equal(ours['img'], theirs['img'])
    assert next_draw == their_draw


@pytest.mark.parametrize('shape', [(97, 61), (40, 130), (20, 23)])
def test_the_resize_is_pillows(shape):
    image = np.random.randint(0, 256, (*shape, 3), np.uint8)[..., ::-1]
    options = dict(scale=32, backend='pillow', interpolation='bicubic')
    (ours, _), (theirs, _) = both('ResizeEdge', image, **options)
    difference = np.abs(ours.pop('img').astype(int) - theirs.pop('img'))
    assert ours == theirs
    assert difference.max() <= 2
    assert difference.mean() < 0.1


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    exif, file = Image.Exif(), str(tmp_path / 'large.jpg')
    exif[0x0112] = 6
    planes = Image.linear_gradient('L'), Image.radial_gradient('L'), Image.new('L', (256, 256), 9)
    Image.merge('RGB', planes).resize((800, 560)).save(file, exif=exif)
    whole, small = (LoadPhoto(side)({'img_path': file})['img'] for side in (None, 100))
    assert small.shape == (200, 140, 3)
    assert np.abs(whole.reshape(200, 4, 140, 4, 3).mean(axis=(1, 3)) - small).mean() < 1.5
    for notes in ({'height': 800, 'width': 560}, {'gt_bboxes': [[0, 0, 9, 9]]}, {'instances': []}):
        assert np.array_equal(LoadPhoto(100)({'img_path': file, **notes})['img'], whole)


def test_the_least_side_follows_the_image_size():
    config = load_config('vlc_mm::vlc/vlc_base_pretrain.py', {'image_size': [96, 512]})
    load, resize, *_ = config.train_dataloader.dataset.pipeline
    assert load.min_side == resize.scale == 512
