"""The parts of the demo that need no Gradio."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.shelf import write_with_threshold
from vlc_mm import InputError, Predictor
from vlc_mm.datasets import images
from vlc_mm.inference.demo import drawing
from vlc_mm.inference.demo.downloads import write_downloads
from vlc_mm.inference.demo.examples import choose_examples
from vlc_mm.inference.demo.finder import Finder, Upload
from vlc_mm.inference.model import load_inference_model
from vlc_mm.text.tokenizer import SPECIAL_TOKENS, WordPieceTokenizer

LETTERS = 'd ##o ##g c ##a ##r'


@pytest.mark.parametrize(
    ('words', 'phrases'),
    [
        ('the dog red car', ['the dog', 'the red car']),
        (f'the of red bolt nut {LETTERS}', ['the bolt', 'the nut']),
        ('hund katze', ['hund', 'katze']),
        ('7', []),
    ],
)
def test_examples_have_only_whole_words_of_the_model(words, phrases):
    examples = choose_examples(WordPieceTokenizer([*SPECIAL_TOKENS, *words.split()]))
    assert examples.phrases == phrases and examples.image is None


def test_a_model_with_no_threshold_gives_the_predictors_box_and_mask(desk):
    finder = Finder(load_inference_model('grounding.pth'))
    findings = finder.find(photo := Upload.read('photos/3.jpg'), ['the red circle'])
    expected = Predictor('grounding.pth').ground('photos/3.jpg', 'the red circle')
    assert findings.to_dict(None)['results'][0]['boxes'] == [list(expected.box)]
    *_, mask = write_downloads(findings, None, desk)
    assert Path(mask).name == '3_the-red-circle_mask.png'
    assert np.array_equal(Image.open(mask), 255 * expected.mask)
    Path('photos/3.jpg').unlink()
    with pytest.raises(InputError, match=r'^3\.jpg has expired'):
        finder.find(photo, ['the red circle'])


def test_masks_are_the_same_one_box_at_a_time(desk, scenes, monkeypatch):
    result = Predictor(write_with_threshold('a.pth', scenes, 0)).ground('photos/1.jpg', 'the red')
    monkeypatch.setattr(drawing, '_MAX_MASK_BYTES', 1)
    assert len(result.boxes) > 1
    assert np.array_equal(drawing.draw_mask(result, (96, 56)), 255 * result.masks.any(axis=0))


def test_a_huge_photo_and_its_mask_are_never_decoded_at_full_size(desk, monkeypatch):
    Image.new('RGB', (6400, 4800)).save('huge.jpg')
    monkeypatch.setattr(images, '_MAX_FULL_SIZE_PIXELS', 10_000_000)
    finder, widths = Finder(load_inference_model('grounding.pth')), []
    head, to_bgr_array = finder.batcher.inference_model.model.head, images.to_bgr_array
    monkeypatch.setattr(images, 'to_bgr_array', lambda a: widths.append(a.width) or to_bgr_array(a))
    masks = head.masks
    monkeypatch.setattr(head, 'masks', lambda a, size: widths.append(size[1]) or masks(a, size))
    findings = finder.find(Upload.read('huge.jpg'), ['the red circle'])
    findings.select(None)[0].panels()
    write_downloads(findings, None, desk)
    assert max(widths) == 1600 and findings.to_dict(None)['width'] == 6400
