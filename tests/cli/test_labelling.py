"""`vlc-mm ground` with several texts, and the labels that it writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.shelf import SIZES, write_checkpoint, write_with_threshold
from tests.support import write_lines
from vlc_mm import Predictor
from vlc_mm.datasets import GroundingDataset
from vlc_mm.inference import batching, coco_labels

pytestmark = pytest.mark.usefixtures('desk')
TEXTS = ['the circle', 'red']
ASKED = '--text "the circle" --text red'
LABEL = f'ground grounding.pth photos {ASKED} --coco labels.json'


@pytest.fixture
def reads(monkeypatch):
    """The photos that are decoded. While a file `stop` exists, the fourth interrupts the run."""
    paths, original = [], batching.load_photo

    def read(path):
        paths.append(path)
        if os.path.exists('stop') and path.endswith('4.jpg'):
            raise KeyboardInterrupt
        return original(path)

    monkeypatch.setattr(batching, 'load_photo', read)
    return paths


@pytest.fixture
def results(desk, scenes):
    """What many.pth finds for each photo and text. Its threshold leaves one photo empty."""
    write_with_threshold('many.pth', scenes, 0.0)
    best = [result.scores[0] for result in Predictor('many.pth').ground('photos', TEXTS)]
    write_with_threshold('many.pth', scenes, np.reshape(best, (5, 2)).max(axis=1).min() + 1e-3)
    found = Predictor('many.pth').ground('photos', TEXTS)
    assert {0, 1} < {len(result.boxes) for result in found}
    return found


def test_each_image_of_each_input_gets_each_text(command):
    write_lines(Path('list.jsonl'), [dict(image='photos/3.jpg', text='blue', id=7)])
    printed, _ = command(f'ground grounding.pth photos/2.jpg {ASKED} list.jsonl --text red --json')
    rows = [json.loads(line) for line in printed]
    expected = [(f'photos/{number}.jpg', text) for number in (2, 3) for text in TEXTS]
    assert [(row['image'], row['text']) for row in rows] == expected
    assert rows[3]['id'] == 7


@pytest.mark.parametrize('fusion_depth', [None, 1], ids=['paper', 'late'])
def test_a_photo_is_read_once_and_each_stem_runs_once(command, scenes, stems, reads, fusion_depth):
    write_checkpoint(
        'one.pth', 'grounding', scenes, **{'model.backbone.fusion_depth': fusion_depth}
    )
    texts = f'{ASKED} --text "a small blue shape"'
    printed, _ = command(
        f'ground one.pth photos {texts} --coco l.json --masks --batch-size 2 --json'
    )
    assert (len(reads), stems['image_stem'], stems['text_stem']) == (5, 5, 3)
    model = Predictor('one.pth')
    for row in map(json.loads, printed):
        assert row['score'] == pytest.approx(
            model.ground(row['image'], row['text']).score, abs=1e-5
        )


def test_more_texts_than_are_kept_give_the_same_maps(monkeypatch):
    model, texts = Predictor('grounding.pth', batch_size=4), [*TEXTS, 'a small blue shape']
    kept = model.ground('photos', texts)
    monkeypatch.setattr('vlc_mm.inference.stems._MAX_TEXTS', 1)
    for one, other in zip(kept, model.ground('photos', texts), strict=True):
        np.testing.assert_allclose(one.affinity, other.affinity, atol=1e-5)
    assert model.model.cached_text_states is None


@pytest.mark.filterwarnings('ignore:__array__:DeprecationWarning')
def test_pycocotools_reads_what_was_found(results, command):
    Path('photos/broken.jpg').write_text('<html>')
    _, said = command(f'ground many.pth photos ./photos/1.jpg {ASKED} --coco labels.json --masks')
    coco = COCO('labels.json')
    assert said[-1].endswith(f'{len(coco.anns)} box(es) in 5 image(s)')
    assert [category['name'] for category in coco.loadCats([1, 2])] == TEXTS
    upright = [size[::-1] if number == 2 else size for number, size in enumerate(SIZES)]
    images = [(i['file_name'], (i['width'], i['height'])) for i in coco.dataset['images']]
    assert images == [(f'photos/{number}.jpg', size) for number, size in enumerate(upright, 1)]
    assert len(coco.imgToAnns) == 4
    for index, result in enumerate(results):
        objects = coco.loadAnns(coco.getAnnIds(index // 2 + 1, index % 2 + 1, iscrowd=False))
        assert [each['score'] for each in objects] == pytest.approx(result.scores, abs=1e-4)
        for each, box, mask in zip(objects, result.boxes, result.masks, strict=True):
            x, y, width, height = each['bbox']
            assert (x, y, x + width, y + height) == pytest.approx(box, abs=0.01)
            # Label Studio reads only polygons, and CVAT refuses one of two points.
            assert all(len(polygon) >= 6 for polygon in each['segmentation'])
            drawn = coco.annToMask(each).astype(bool)
            assert drawn[mask].mean() > 0.97 if mask.any() else drawn.any()
            assert each['area'] == pytest.approx(drawn.sum(), rel=0.1)
    command(f'ground many.pth photos {ASKED} --coco labels.json')
    for each in COCO('labels.json').anns.values():  # CVAT needs the key, even with no mask.
        assert each['segmentation'] == []
        assert each['area'] == pytest.approx(np.prod(each['bbox'][2:]), abs=0.01)


def test_polygons_run_round_the_pixels_at_the_images_size():
    mask = np.zeros((4, 6), bool)
    mask[0, 0] = mask[2:, 3:] = True
    polygons = coco_labels._trace_polygons(mask, (40, 120))
    assert sorted(sorted(points.tolist()) for points in polygons) == [
        [[0, 0], [0, 10], [20, 0], [20, 10]],
        [[60, 20], [60, 40], [120, 20], [120, 40]],
    ]


@pytest.mark.parametrize(
    'target', ['photos/l.json', 'new/deep/l.json', 'link/l.json', 'link/../l.json', '~/l.json']
)
def test_file_names_lead_from_the_file_to_the_photos(command, monkeypatch, desk, target):
    monkeypatch.setenv('HOME', str(desk / 'home'))
    os.makedirs('far/away')
    os.symlink('far/away', 'link')
    command(f'ground grounding.pth photos/1.jpg {desk}/link/../../photos/2.jpg red --coco {target}')
    file = Path(target).expanduser()
    names = [image['file_name'] for image in json.loads(file.read_text())['images']]
    assert [(file.parent / name).resolve() for name in names] == sorted(desk.glob('photos/[12]*'))
    assert os.path.isabs(names[0]) == (target == 'link/l.json')


def test_an_interrupted_run_keeps_the_old_file_and_goes_on(command, reads):
    command(f'{LABEL} --batch-size 1')
    whole, files = Path('labels.json').read_bytes(), set(os.listdir())
    command('ground grounding.pth photos/1.jpg blue --coco labels.json')
    old = Path('labels.json').read_bytes()
    Path('stop').touch()
    assert 'same command again' in command(f'{LABEL} --batch-size 1', 130)[1][-1]
    os.remove('stop')
    assert Path('labels.json').read_bytes() == old
    [progress] = Path().glob('.labels.json.*')
    stopped = progress.read_bytes() + b'{"image": {"file_na'

    def count_reads(line):
        progress.write_bytes(stopped)
        reads.clear()
        command(f'{line} --batch-size 1')
        assert set(os.listdir()) == files
        return [Path(path).stem for path in reads]

    assert count_reads(LABEL) == ['3', '4', '5']
    assert Path('labels.json').read_bytes() == whole
    for other in ('--text blue', '--min-score 0', '--json', '--cfg-options model.head.step=8'):
        assert len(count_reads(f'{LABEL} {other}')) == 5
    Image.new('RGB', (20, 30)).save('photos/1.jpg')
    assert count_reads(LABEL) == ['1', '3', '4', '5']
    assert json.loads(Path('labels.json').read_text())['images'][0]['height'] == 30


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('photos red --text blue', 'red does not exist'),
        ('photos --text red --text " "', 'A phrase is empty'),
        ('photos --coco l.json', 'No phrase is given'),
        ('photos red --coco labels', 'ends with .json'),
        ('photos red --coco photos', 'also an input'),
        ('photos red --coco photos/1.jpg', 'also an input'),
        ('list.json red --coco ./list.json', 'also an input'),
        ('photos red --coco list.json', 'was not written by this command'),
        ('photos red --coco vqa.pth/l.json', 'cannot be written'),
        ('list.json --coco l.json', "photos/1.jpg is not asked for 'blue'"),
        ('photos --text red --text Red. --coco l.json', 'as one category'),
        ('vqa.pth red --coco l.json', 'cannot be decoded'),
        ('photos red --coco l.json --min-score 30', 'between 0 and 1'),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(command, arguments, message):
    rows = [dict(image='photos/1.jpg', text='red'), dict(image='photos/2.jpg', text='blue')]
    Path('list.json').write_text(json.dumps(rows))
    before = {file: file.stat().st_size for file in Path().rglob('*.*')}
    printed, [said] = command(f'ground grounding.pth {arguments}', status=2)
    assert message in said and printed == []
    assert {file: file.stat().st_size for file in Path().rglob('*.*')} == before


@pytest.mark.parametrize('checkpoint', ['many.pth', 'grounding.pth'])
def test_both_outputs_are_read_back_from_another_folder(results, command, monkeypatch, checkpoint):
    found = Predictor(checkpoint).ground('photos', TEXTS)
    expected = {(os.path.abspath(result.image), result.text): result.boxes for result in found}
    printed, _ = command(f'ground {checkpoint} photos {ASKED} --coco a/b/l.json --json --masks')
    Path('l.jsonl').write_text('\n'.join(printed))
    monkeypatch.chdir('a')
    for root, file in (('b', 'l.json'), ('..', 'a/b/l.json'), ('..', 'l.jsonl')):
        data = GroundingDataset(data_root=root, ann_file=file, test_mode=True)
        rows = [data.get_data_info(index) for index in range(len(data))]
        boxes = {(os.path.abspath(row['img_path']), row['text']): row['gt_bboxes'] for row in rows}
        assert boxes.keys() == expected.keys()
        for key, due in expected.items():
            np.testing.assert_allclose(boxes[key], np.reshape(due, (-1, 4)), atol=0.01)


def test_a_photo_that_is_read_reduced_is_labelled_in_its_own_pixels(results, command, monkeypatch):
    Image.new('RGB', (400, 320), 'red').save('big.jpg')
    whole = Predictor('many.pth').ground('big.jpg', 'red', min_score=0)
    monkeypatch.setattr('vlc_mm.datasets.images._MAX_FULL_SIZE_PIXELS', 100_000)
    assert batching.load_photo('big.jpg').pixels.shape == (80, 100, 3)
    [line], _ = command('ground many.pth big.jpg red --json --min-score 0')
    np.testing.assert_allclose(json.loads(line)['boxes'], whole.boxes, atol=0.01)
