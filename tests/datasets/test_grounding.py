import json
import pickle

import numpy as np
import pytest
import torch
from mmdet.datasets import RefCocoDataset
from PIL import Image

from tests.support import read_expressions, write_lines
from vlc_mm import InputError
from vlc_mm.datasets import GroundingDataset, RefCOCOGrounding
from vlc_mm.datasets.refcoco import HELD_OUT_SPLITS, TRAIN_SPLITS

SPLITS = TRAIN_SPLITS + HELD_OUT_SPLITS
TRANSVG = {'refcoco': 'unc', 'refcoco+': 'unc+', 'refcocog': 'gref_umd'}


def rows(data):
    records = map(data.get_data_info, range(len(data)))
    return [(r['img_path'], r['text'], *r['gt_bboxes'][0].astype(float).round(2)) for r in records]


def write_variants(root, layout):
    """A photo a split. Each variant also trains on another variant's held-out photo."""
    (root / 'train2014').mkdir()
    for number in range(len(SPLITS)):
        Image.new('RGB', (40, 30)).save(root / 'train2014' / f'{number}.jpg')
    photos = {name: [number] for number, name in enumerate(SPLITS)}
    for train, held_out in zip(
        TRAIN_SPLITS, ('refcocog_test', 'refcoco_val', 'refcoco+_testB'), strict=True
    ):
        photos[train] += photos[held_out]
    images = [dict(id=n, file_name=f'{n}.jpg', width=40, height=30) for n in range(len(SPLITS))]
    objects = [dict(id=n, image_id=n, bbox=[n, 2, 10, 20]) for n in range(len(SPLITS))]
    refs = {variant: [] for variant in TRANSVG}
    for name, numbers in photos.items():
        variant, split = name.split('_')
        folder = root / {'official': variant, 'mdetr': 'mdetr_annotations'}.get(
            layout, TRANSVG[variant]
        )
        folder.mkdir(exist_ok=True)
        if layout == 'official':
            refs[variant] += [
                dict(ann_id=n, split=split, sentences=[dict(sent=name)]) for n in numbers
            ]
            split_by = 'umd' if variant == 'refcocog' else 'unc'
            (folder / f'refs({split_by}).p').write_bytes(pickle.dumps(refs[variant], 0))
            (folder / 'instances.json').write_text(
                json.dumps(dict(images=images, annotations=objects))
            )
        elif layout == 'mdetr':
            entries = [{**images[n], 'caption': name} for n in numbers]
            content = dict(images=entries, annotations=[objects[n] for n in numbers])
            (folder / f'finetune_{name}.json').write_text(json.dumps(content))
        else:
            records = [(f'{n}.jpg', '', objects[n]['bbox'], name, []) for n in numbers]
            torch.save(records, folder / f'{folder.name}_{split}.pth')


@pytest.mark.slow
@pytest.mark.parametrize('layout', ['official', 'mdetr', 'transvg'])
def test_every_layout_gives_the_same_splits(tmp_path, layout, capsys):
    write_variants(tmp_path, layout)

    def expected(names):
        numbered = ((SPLITS.index(name), name) for name in names)
        return [(f'{tmp_path}/train2014/{n}.jpg', name, n, 2, n + 10, 22) for n, name in numbered]

    test = RefCOCOGrounding(str(tmp_path), test_mode=True)
    assert rows(test) == expected(HELD_OUT_SPLITS)
    assert [test[i]['split'] for i in range(8)] == list(HELD_OUT_SPLITS)
    assert rows(RefCOCOGrounding(str(tmp_path))) == expected(TRAIN_SPLITS)
    assert len(RefCOCOGrounding(str(tmp_path), 'refcoco_train')) == 1
    assert len(RefCOCOGrounding(str(tmp_path), exclude_held_out=False)) == 6


def test_the_exclusion_is_reported(tmp_path, monkeypatch):
    write_variants(tmp_path, 'official')
    messages = []
    monkeypatch.setattr('vlc_mm.datasets.refcoco.print_log', lambda m, **_: messages.append(m))
    RefCOCOGrounding(str(tmp_path))
    assert messages == [
        'Left out 3 training expressions on 3 photos that are in a val or test split; 3 remain.'
    ]


@pytest.mark.slow
@pytest.mark.parametrize(('split', 'count'), [('train', 1788), ('val', 462)])
def test_the_official_layout_equals_the_json_lines(real_data, split, count):
    root = str(real_data / 'refcoco-mini')
    official = rows(RefCOCOGrounding(root, test_mode=split == 'val'))
    assert len(official) == count
    assert sorted(official) == sorted(rows(GroundingDataset(f'{split}.jsonl', data_root=root)))


def test_transvgs_real_file(real_data):
    expressions = read_expressions(real_data / 'annotations/transvg_unc_testA.pth')
    assert (len(expressions), len({e.image for e in expressions})) == (5657, 750)
    assert expressions[0].box == pytest.approx((303.58, 69.03, 596.87, 494.82))


def test_mmdetection_reads_our_scenes_alike(scenes):
    theirs = RefCocoDataset(
        data_root=str(scenes), ann_file='refcoco/instances.json', split_file='refcoco/refs(unc).p',
        data_prefix=dict(img_path='train2014'), split='val', text_mode='original',
    )  # fmt: skip
    records = map(theirs.get_data_info, range(len(theirs)))
    expected = {(r['img_path'], text) for r in records for text in r['text']}
    assert {row[:2] for row in rows(RefCOCOGrounding(str(scenes), 'refcoco_val'))} == expected


def test_phrases_from_json_lines_and_mdetr(tmp_path):
    Image.new('RGB', (40, 30)).save(tmp_path / 'a.jpg')
    text, boxes = 'a cat on a mat', [[1, 2, 3, 4], [5, 6, 7, 8]]
    phrases = [dict(text='cat', bbox=boxes[0]), dict(span=[9, 14], bbox=boxes[1])]
    write_lines(tmp_path / 'a.jsonl', [dict(image='a.jpg', text=text, phrases=phrases)])
    annotations = [
        dict(image_id=0, bbox=box, tokens_positive=[span])
        for box, span in zip(boxes, ([2, 5], [9, 14]), strict=True)
    ]
    mdetr = dict(images=[dict(id=0, file_name='a.jpg', caption=text)], annotations=annotations)
    (tmp_path / 'a.json').write_text(json.dumps(mdetr))
    for name in ('a.jsonl', 'a.json'):
        record = GroundingDataset(str(tmp_path / name))[0]
        assert record['phrase_spans'] == [[2, 5], [9, 14]]
        assert record['phrase_bboxes'].tolist() == [[1, 2, 4, 6], [5, 6, 12, 14]]
        assert 'gt_bboxes' not in GroundingDataset(str(tmp_path / name), test_mode=True)[0]


def test_shuffling_moves_only_the_texts(scenes):
    plain, shuffled = (
        np.array(rows(RefCOCOGrounding(str(scenes), shuffle_text=s))) for s in (0, 1)
    )
    assert sorted(plain[:, 1]) == sorted(shuffled[:, 1])
    assert (plain[:, 1] != shuffled[:, 1]).mean() > 0.9
    assert np.array_equal(np.delete(plain, 1, 1), np.delete(shuffled, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(text='  '), 'the text is empty'),
        (dict(bbox=[30, 5, 38, 25]), r'outside a\.jpg, which is 40 x 30.*set box_units=.percent'),
        (dict(bbox=[-9, 5, 20, 5]), 'outside'),
        (dict(bbox=[5, 5, 0, 5]), 'no area'),
        (dict(bbox=[5, 5, float('nan'), 5]), 'not finite'),
        (dict(bbox=[5, 5, 5]), 'four numbers'),
        (dict(text='x' * 2001), 'the limit is 2000'),
        (dict(bbox=[0.1, 0.2, 0.5, 0.5]), 'fractions'),
        (dict(image='b.jpg'), r'b\.jpg does not exist'),
        (dict(segmentation=[1, 2, 3]), "COCO's form"),
        (dict(phrases=[dict(text='dog', bbox=[1, 1, 2, 2])]), 'occurs 0 times'),
        (dict(phrases=[dict(span=[0, 99], bbox=[1, 1, 2, 2])]), 'not within the text'),
    ],
)
def test_bad_records_are_named(tmp_path, change, message):
    Image.new('RGB', (40, 30)).save(tmp_path / 'a.jpg')
    good = dict(image='a.jpg', text='cat', bbox=[30, 5, 11, 5])
    assert rows(GroundingDataset(write_lines(tmp_path / 'a.jsonl', [good])))[0][2:] == (
        30,
        5,
        40,
        10,
    )
    with pytest.raises(InputError, match=rf'a\.jsonl, line 2.*{message}'):
        GroundingDataset(
            write_lines(tmp_path / 'a.jsonl', [good, {**good, **change}]), test_mode=True
        )


def test_unknown_splits_and_missing_roots(scenes, tmp_path):
    with pytest.raises(InputError, match=r"no split 'refcocog_testA'.*refcocog_test"):
        RefCOCOGrounding(str(scenes), ['refcocog_testA'])
    with pytest.raises(InputError, match='has no refcoco_testB'):
        RefCOCOGrounding(str(scenes), ['refcoco_val', 'refcoco_testB'])
    with pytest.raises(InputError, match=r"no split 'dev'.*\['testA', 'train', 'val', 'all'\]"):
        GroundingDataset(str(scenes / 'refcoco/refs(unc).p'), 'dev')
    with pytest.raises(
        InputError, match=r'does not exist.*train2014.*refs\(unc\)\.p.*MDETR.*TransVG'
    ):
        RefCOCOGrounding(str(tmp_path / 'nowhere'))


@pytest.mark.parametrize(
    'step',
    [
        dict(type='ResizeEdge', scale=32),
        dict(type='CenterCrop', crop_size=32),
        dict(type='RandomApply', transforms=[dict(type='RandomFlip', prob=1.0)]),
        dict(type='RandAugment', policies='simple_increasing', num_policies=1, magnitude_level=1),
    ],
)
def test_steps_that_would_falsify_the_targets_are_refused(scenes, step):
    harmless = [dict(type='ColorJitter', brightness=0.1), dict(type='Resize', scale=32)]
    assert len(RefCOCOGrounding(str(scenes), pipeline=harmless))
    with pytest.raises(InputError, match='would make the boxes or the text untrue'):
        RefCOCOGrounding(str(scenes), pipeline=[*harmless, step])
