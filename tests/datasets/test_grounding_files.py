"""Grounding files in the style of COCO, ODVG and MDETR: their quirks, and their faults."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from mmdet.datasets import Flickr30kDataset, ODVGDataset
from pycocotools.coco import COCO

from tests.datasets.box_files import GroundingDataset, write_json
from tests.datasets.grounding_checks import BOX, CORNERS, SIZE, check, read
from tests.datasets.grounding_checks import blank_photos as blank_photos
from tests.support import write_lines
from vlc_mm import InputError
from vlc_mm.evaluation.masks import decode_segmentation


def coco(annotations, names=('cat', 'dog', 'hot_dog'), path='a.json', **content):
    content = dict(
        images=[dict(id=n, file_name=f'{name}.jpg', **SIZE) for n, name in enumerate('ab')],
        categories=[dict(id=n, name=name) for n, name in enumerate(names)],
        annotations=[dict(id=n, image_id=0, category_id=0, bbox=BOX) | annotation
                     for n, annotation in enumerate(annotations)],
    ) | content  # fmt: skip
    return str(write_json(Path(path), content))


def mdetr(captions, annotations, **extras):
    images = [dict(id=n, file_name='a.jpg', caption=c, **SIZE, **extras) for n, c in captions]
    return coco(annotations, images=images)


def test_absent_categories_are_drawn_by_the_photo_alone():
    names = [f'thing {letter}' for letter in 'abcdefghij']
    path = coco([{}], names)
    drawn = read(path)
    assert drawn.pop(('a.jpg', 'thing a')) == [CORNERS]
    assert [photo for photo, _ in drawn] == ['a.jpg'] * 2 + ['b.jpg'] * 2
    assert not any(drawn.values())
    assert [len(read(path, negatives=n)) for n in (0, 5, 99, 'all')] == [1, 11, 20, 20]
    assert len(read(path, test_mode=True)) == 20
    only_b = coco([], names, images=[dict(id=5, file_name='b.jpg')])
    assert list(read(only_b)) == list(drawn)[2:]


def test_min_area_measures_the_union_and_makes_no_negative():
    # Of the photo's 4800 pixels, the cats cover 900 and the dogs 480.
    dogs = [dict(category_id=1), dict(category_id=1, bbox=[12, 20, 30, 15])]
    path = coco([{}, dict(bbox=[45, 20, 30, 15]), *dogs])
    texts = {text for photo, text in read(path, min_area=0.15, negatives='all') if photo == 'a.jpg'}
    assert texts == {'cat', 'hot dog'}
    assert '1 text(s) cover less than min_area=0.15' in check(path, min_area=0.15)[2]


def test_crowds_are_neither_targets_nor_absent():
    path = coco([{}, dict(iscrowd=1, bbox=[0, 0, 9, 9]), dict(category_id=1, iscrowd=1)])
    assert ('a.jpg', 'dog') not in read(path, negatives='all')
    cat, dog, *absent = GroundingDataset(path, test_mode=True)
    assert (cat['gt_bboxes'].tolist(), cat['crowd_bboxes'].tolist()) == ([CORNERS], [[0, 0, 9, 9]])
    assert (dog['gt_bboxes'].shape, dog['crowd_bboxes'].tolist()) == ((0, 4), [CORNERS])
    assert not any('crowd_bboxes' in sample for sample in absent)


def test_the_pipeline_carries_no_box_a_crowd_and_the_category():
    path = coco([{}, dict(iscrowd=1, bbox=[0, 0, 80, 60])], names=['left shoe'])
    steps = [dict(type=name, prob=1.0) for name in ('CropAroundTargets', 'FlipWithText')]
    pipeline = [dict(type='LoadPhoto'), *steps, dict(type='PackGroundingInputs')]
    shoe, nothing = (s['data_samples'] for s in GroundingDataset(path, pipeline=pipeline))
    assert (shoe.text, shoe.category) == ('right shoe', 'left shoe')
    assert (shoe.gt_bboxes.tolist(), shoe.ori_shape) == ([[40, 20, 70, 35]], (60, 80))
    assert shoe.crowd_bboxes.tolist() == [[0, 0, 80, 60]]
    assert nothing.gt_bboxes.shape == (0, 4) and nothing.ori_shape[1] >= 64


def test_polygons_and_encoded_masks_are_united():
    encoded = dict(size=[60, 80], counts=[0, 120, 4680])
    path = coco([dict(segmentation=[[10, 20, 40, 20, 40, 35, 10, 35]]), dict(segmentation=encoded)])
    union = GroundingDataset(path, test_mode=True)[0]['segmentation']
    assert decode_segmentation(union, (60, 80), '').sum() == 450 + 120


def test_real_coco_equals_pycocotools(real_data):
    path = str(real_data / 'coco-tiny/annotations/instances_val2017.json')
    theirs = COCO(path)
    ids = {image['file_name']: key for key, image in theirs.imgs.items()}
    data = GroundingDataset(path, test_mode=True, negatives=0)
    assert len(data) == len({(a['image_id'], a['category_id']) for a in theirs.anns.values()})
    for sample in data:
        image, category = ids[Path(sample['img_path']).name], theirs.getCatIds([sample['text']])
        objects = theirs.loadAnns(theirs.getAnnIds(image, category, iscrowd=False))
        x, y, w, h = np.array([annotation['bbox'] for annotation in objects]).T
        np.testing.assert_allclose(sample['gt_bboxes'].T, [x, y, x + w, y + h], atol=0.02)
        mask = np.any([theirs.annToMask(annotation) for annotation in objects], axis=0)
        assert (decode_segmentation(sample['segmentation'], mask.shape, '') == mask).all()


@pytest.mark.parametrize('project', ['my-pets', 'cat'])
def test_roboflows_parent_category_is_no_text(project):
    parent = dict(id=0, name=project, supercategory='none')
    categories = [parent, dict(id=1, name='cat', supercategory=project)]
    path = coco([dict(category_id=1)], path='_annotations.coco.json', categories=categories)
    assert read(path) == {('a.jpg', 'cat'): [CORNERS], ('b.jpg', 'cat'): []}


def test_cvats_folders_masks_and_turned_boxes():
    Path('export/images/default').mkdir(parents=True)
    for name in ('a.jpg', 'b.jpg'):
        Path(name).rename(f'export/images/default/{name}')
    turned = dict(iscrowd=1, attributes=dict(occluded=False, rotation=90.0))
    path = coco([turned], path='export/annotations/instances_default.json')
    sample = GroundingDataset(path, data_root='.')[0]
    assert sample['img_path'].endswith('export/images/default/a.jpg')
    assert sample['gt_bboxes'].tolist() == [[17.5, 12.5, 32.5, 42.5]]


def test_label_studios_paths_and_null_sizes():
    Path('images').mkdir()
    Path('a.jpg').rename('images/a.jpg')
    image = dict(id=0, file_name='../../studio/media/upload/1/a.jpg', width=None, height=None)
    path = coco([dict(segmentation=[], ignore=0, iscrowd=0)], path='result.json', images=[image])
    assert read(path, negatives=0, test_mode=True) == {('a.jpg', 'cat'): [CORNERS]}


def test_lvis_says_which_categories_are_absent():
    image = dict(id=0, coco_url='http://a.test/./a.jpg', neg_category_ids=[2], **SIZE)
    expected = {('a.jpg', 'cat'): [CORNERS], ('a.jpg', 'hot dog'): []}
    assert read(coco([{}], images=[image]), test_mode=True) == expected


def test_a_detection_files_flawed_boxes_are_mended_and_counted():
    flat, long = dict(category_id=1, bbox=[5, 5, 9, 0]), dict(bbox=[-9, 0, 99, 9])
    path = coco([{}, flat, long])
    found = read(path, negatives='all')
    assert found['a.jpg', 'cat'] == [CORNERS, [0, 0, 80, 9]] and ('a.jpg', 'dog') not in found
    assert '1 box(es) have no area' in check(path)[2] and '1 box(es) reach out' in check(path)[2]
    faulty = coco([dict(category_id=9), dict(bbox=None), dict(bbox=[900, 900, 5, 5])])
    for problem, words in zip(check(faulty)[1], ('category_id 9', 'four', 'outside'), strict=True):
        assert words in problem


def test_odvgs_phrases_equal_mmdetections():
    regions = [
        dict(bbox=[[1, 1, 9, 9], [11, 1, 19, 9]], phrase='two owls', tokens_positive=[[0, 8]]),
        dict(bbox=CORNERS, phrase='a branch', tokens_positive=[[12, 20]]),
    ]
    row = dict(filename='a.jpg', grounding=dict(caption='two owls on a branch', regions=regions))
    path = write_lines(Path('a.jsonl'), [row | SIZE])
    theirs = ODVGDataset(ann_file=path, data_prefix=dict(img=''), return_classes=True)[0]
    [ours] = GroundingDataset(path)
    assert ours['phrase_bboxes'].tolist() == [one['bbox'] for one in theirs['instances']]
    assert ours['phrase_spans'] == [[0, 8], [0, 8], [12, 20]]
    for region in regions:  # Open-GroundingDino's files have no spans.
        del region['tokens_positive']
    [found] = GroundingDataset(write_lines(Path('a.jsonl'), [row]))
    assert found['phrase_spans'] == ours['phrase_spans']


def test_a_label_map_names_the_ids_and_adds_categories():
    row = dict(filename='a.jpg', detection=dict(instances=[dict(bbox=CORNERS, label=1)]))
    path = write_lines(Path('a.jsonl'), [row])
    write_json(Path('map.json'), {'0': 'cat', '1': 'dog'})
    for label_map in ('map.json', ['cat', 'dog'], {0: 'cat', 1: 'dog'}):
        assert read(path, label_map=label_map) == {
            ('a.jpg', 'dog'): [CORNERS],
            ('a.jpg', 'cat'): [],
        }
    with pytest.raises(InputError, match=r'line 1: the category 1 has no name.*label_map'):
        read(path)
    assert list(read(coco([{}]), label_map=dict(cat='a kitten'), negatives=0)) == [
        ('a.jpg', 'a kitten')
    ]


def test_flickr30k_entities_has_only_phrases_as_in_mmdetection():
    box = dict(tokens_positive=[[0, 5]], phrase_ids=3, iscrowd=0)
    path = mdetr([(0, 'A dog runs .')], [box], tokens_positive_eval=[[[0, 5]]])
    theirs = Flickr30kDataset(ann_file=path, data_prefix=dict(img=''), test_mode=True)[0]
    [ours] = GroundingDataset(path, test_mode=True)
    assert 'gt_bboxes' not in ours and [ours['phrase_spans']] == theirs['tokens_positive']
    assert ours['phrase_bboxes'].tolist() == [theirs['instances'][0]['bbox']]


def test_an_mdetr_caption_with_no_box_is_counted():
    records, problems, notes = check(mdetr([(0, 'a cat'), (1, 'a dog')], [{}]))
    assert (len(records), problems) == (1, [])
    assert '1 caption(s) have no annotation, and are left out (first: a.json, image 1)' in notes


@pytest.mark.parametrize(
    ('captions', 'spans', 'message'),
    [
        ([(0, 'a cat'), (0, 'a dog')], [[0, 5]], 'two entries of "images" have the id 0'),
        ([(0, 'a cat')], [], "annotation 0: no box of the caption 'a cat' has a span"),
        ([(0, 'a cat')], [0, 5], r'"tokens_positive" is \[0, 5\].*\[\[start, end\], ...\]'),
    ],
)
def test_faults_in_mdetr_files(captions, spans, message):
    with pytest.raises(InputError, match=message):
        GroundingDataset(mdetr(captions, [dict(tokens_positive=spans)] * 2))


def test_a_ref_must_lead_to_one_object():
    coco([{}, dict(id=0, image_id=1)], path='instances.json')
    ref = dict(ann_id=0, split='train', sentences=[dict(sent='a cat')])
    Path('refs.p').write_bytes(pickle.dumps([ref]))
    with pytest.raises(InputError, match='ref 0: its ann_id 0 belongs to several annotations'):
        GroundingDataset('refs.p')


def test_every_annotation_without_a_photo_is_listed():
    records, problems, _ = check(coco([dict(image_id=7), {}, dict(image_id=8)]), negatives=0)
    assert [record.boxes for record in records] == [[tuple(CORNERS)]]
    assert len(problems) == 2 and 'image_id 7' in problems[0] and 'image_id 8' in problems[1]
