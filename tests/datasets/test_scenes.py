import re
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from vlc_mm.datasets.scenes import language, world

RELATION = '(left of|right of|above|below)'


def fitting(words, shapes):
    wanted = set(words.split()) - {'the', 'shape'}
    return [shape for shape in shapes if wanted <= {shape.kind, shape.colour, shape.size}]


def holds(a, relation, b):
    x, y = a.left - b.left + (a.side - b.side) / 2, a.top - b.top + (a.side - b.side) / 2
    return {'left of': -x, 'right of': x, 'above': -y, 'below': y}[relation] > 0


@given(seed=st.integers(0, 10**6))
def test_each_expression_fits_its_target_alone(seed):
    random = Random(seed)
    shapes = world.random_scene(random)
    image = world.draw(shapes, random)
    for target in shapes:
        centre = image.getpixel((target.left + target.side // 2, target.top + target.side // 2))
        assert (
            max(abs(a - b) for a, b in zip(centre, world.COLOURS[target.colour], strict=True)) <= 12
        )
        for text in language.expressions(target, shapes, random):
            assert set(text.split()) <= set(language.WORDS)
            subject, *rest = re.split(RELATION, text)
            found = fitting(subject, shapes)
            if rest:
                [landmark] = fitting(rest[1], shapes)
                found = [shape for shape in found if holds(shape, rest[0], landmark)]
            assert found == [target]


@given(seed=st.integers(0, 10**6))
def test_captions_are_true(seed):
    random = Random(seed)
    shapes = world.random_scene(random)
    first, *others = language.caption(shapes, random).split(' and ')
    subject, relation, landmark = re.split(RELATION, first)
    assert any(
        holds(a, relation, b) for a in fitting(subject, shapes) for b in fitting(landmark, shapes)
    )
    assert all(fitting(words, shapes) for words in others)


def test_held_out_scenes_are_new(scenes):
    photos = [file.read_bytes() for file in (scenes / 'train2014').iterdir()]
    assert len(set(photos)) == 24 + 5 + 7
