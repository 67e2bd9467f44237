import re
from random import Random
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from vlc_mm.datasets import RefCOCOGrounding
from vlc_mm.datasets.scenes import colour_only_accuracy, language, world, write_scenes

RELATION = '(left of|right of|above|below)'
ORDERS = {'left': 'left of', 'right': 'right of', 'top': 'above', 'bottom': 'below'}


def fitting(words, shapes):
    wanted = set(words.split()) - {'the', 'shape'}
    return [shape for shape in shapes if wanted <= {shape.kind, shape.colour, shape.size}]


def holds(a, relation, b):
    x, y = a.left - b.left + (a.side - b.side) / 2, a.top - b.top + (a.side - b.side) / 2
    return {'left of': -x, 'right of': x, 'above': -y, 'below': y}[relation] > 0


def referents(text, shapes, ignored=()):
    """The shapes that `text` fits, for a reader who skips the words in `ignored`."""
    subject, *rest = re.split(RELATION, text)
    words = set(subject.split())
    found = fitting(' '.join(words - {*ignored, *ORDERS}), shapes)
    if 'place' in ignored:
        return found
    if rest:
        [landmark] = fitting(rest[1], shapes)
        return [shape for shape in found if holds(shape, rest[0], landmark)]
    for word in words & {*ORDERS}:
        return [a for a in found if all(a is b or holds(a, ORDERS[word], b) for b in found)]
    return found


@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from([world.make_scene, world.make_two_colour_scene]),
)
def test_each_expression_fits_its_target_alone(seed, kind):
    random = Random(seed)
    shapes = kind(random)
    image = world.draw(shapes, random)
    for target in shapes:
        centre = image.getpixel((target.left + target.side // 2, target.top + target.side // 2))
        assert (
            max(abs(a - b) for a, b in zip(centre, world.COLOURS[target.colour], strict=True)) <= 12
        )
        for text in language.make_expressions(target, shapes, random):
            assert set(text.split()) <= set(language.WORDS)
            assert referents(text, shapes) == [target]


@pytest.mark.parametrize('ignored', [world.COLOURS, world.OUTLINES, world.SIZES, ['place']])
def test_colour_shape_size_and_place_are_each_needed(ignored):
    random = Random(0)
    ambiguous = [
        referents(text, shapes, ignored) != [target]
        for shapes in (world.make_two_colour_scene(random) for _ in range(150))
        for target in shapes
        for text in language.make_expressions(target, shapes, random)
    ]
    assert fmean(ambiguous) > 0.1


@pytest.mark.slow
def test_the_colour_only_rule_against_one_that_looks_at_the_pixels(tmp_path):
    write_scenes(tmp_path, {}, grounding_counts={'testA': 60})
    data = RefCOCOGrounding(data_root=str(tmp_path), splits='refcoco_testA', test_mode=True)
    records, chances = [*map(data.get_data_info, range(len(data)))], []
    for record in records:
        colour = next(world.COLOURS[w] for w in record['text'].split() if w in world.COLOURS)
        distances = np.abs(np.array(Image.open(record['img_path']), int) - colour).max(axis=-1)
        areas = np.bincount(ndimage.label(distances < 30)[0].ravel())[1:]
        chances.append(1 / (areas > 30).sum())
    accuracy = colour_only_accuracy(tmp_path, [(r['img_path'], r['text']) for r in records])
    assert accuracy == pytest.approx(fmean(chances))
    assert accuracy <= 0.55


@given(seed=st.integers(0, 10**6))
def test_captions_are_true(seed):
    random = Random(seed)
    shapes = world.make_scene(random)
    first, *others = language.make_caption(shapes, random).split(' and ')
    subject, relation, landmark = re.split(RELATION, first)
    assert any(
        holds(a, relation, b) for a in fitting(subject, shapes) for b in fitting(landmark, shapes)
    )
    assert all(fitting(words, shapes) for words in others)


@given(seed=st.integers(0, 10**6))
def test_set_expressions_list_exactly_the_shapes_that_fit(seed):
    random = Random(seed)
    shapes = world.make_two_colour_scene(random)
    expressions = language.make_set_expressions(shapes, random)
    assert [min(len(indices), 2) for indices in expressions.values()] in ([0, 1, 2], [0, 2])
    for text, indices in expressions.items():
        assert [shapes[index] for index in indices] == fitting(text, shapes)


def test_held_out_scenes_are_new(scenes):
    photos = [file.read_bytes() for file in (scenes / 'train2014').iterdir()]
    assert len(set(photos)) == 24 + 5 + 7
