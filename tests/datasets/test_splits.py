import hashlib
import json
import random
import shutil
from pathlib import Path

import pytest
from mmpretrain.registry import DATASETS

from tests.datasets.corpora import jpeg, write
from tests.support import write_lines
from vlc_mm.datasets.photo_sets import PhotoSet, describe_shared_photos
from vlc_mm.errors import InputError

LABELS = {
    'GroundingDataset': dict(bbox=[1, 1, 4, 4]),
    'ImageCaptionDataset': {},
    'CaptioningDataset': {},
    'VQADataset': dict(answer='yes'),
    'NLVRDataset': dict(label=True),
}
each_task = pytest.mark.parametrize('kind', LABELS)
JPEG = jpeg(0)


def make_row(kind, name, **fields):
    images = dict(images=[name, f'right/{name}']) if kind == 'NLVRDataset' else dict(image=name)
    return {**images, 'text': f'about {name}', **LABELS[kind], **fields}


def write_data(folder, rows):
    for row in rows:
        for name in row.get('images') or [row['image']]:
            write(folder / name, JPEG)
    return write_lines(folder / 'labels.jsonl', rows)


def write_splits(folder, kind, splits):
    rows = [make_row(kind, f'{n}.jpg', split=split) for n, split in enumerate(splits)]
    return write_data(folder, rows)


def build(kind, file, **options):
    # Serialising collects garbage, which would take most of these tests' time.
    return DATASETS.get(kind)(str(file), serialize_data=False, **options)


def photos(data):
    """The number in the name of each sample's first photo."""
    paths = (data.get_data_info(index)['img_path'] for index in range(len(data)))
    return {int(Path(path if isinstance(path, str) else path[0]).stem) for path in paths}


@each_task
def test_a_split_column_is_honoured_in_peoples_spellings(tmp_path, kind):
    splits = ['train', ' Training', None, 'Val', 'valid', 'VALIDATION', 'Test', 'tarin']
    file = write_splits(tmp_path, kind, splits)
    training = build(kind, file)
    assert photos(training) == {0, 1, 2}
    assert "['tarin'] are not train, val or test" in training.notes[1]
    assert photos(build(kind, file, test_mode=True)) == {3, 4, 5}
    assert photos(build(kind, file, split='test_or_val', test_mode=True)) == {6}
    assert photos(build(kind, file, split=['Validation', 'tarin'])) == {3, 4, 5, 7}
    assert len(build(kind, file, split='all')) == 8
    with pytest.raises(InputError, match=r"labels\.jsonl has no split 'testB'.*'test', 'train'"):
        build(kind, file, split='testB')


@each_task
def test_test_rows_are_scored_and_never_trained_on(tmp_path, kind):
    file = write_splits(tmp_path, kind, ['testA', 'testB'])
    assert photos(build(kind, file, test_mode=True)) == {0, 1}
    with pytest.raises(InputError, match="no split 'train'"):
        build(kind, file)


def test_dev_and_numbered_folds(tmp_path):
    file = write_splits(tmp_path, 'VQADataset', ['train', 'dev'])
    assert photos(build('VQADataset', file, test_mode=True)) == {1}
    file = write_splits(tmp_path, 'ImageCaptionDataset', [0, 1, 2])
    assert photos(build('ImageCaptionDataset', file, split=[0, 2])) == {0, 2}


def test_split_fields_in_cocos_structure_and_in_winoground(tmp_path):
    images = [
        dict(id=n, file_name=f'{n}.jpg', caption='a', split=split)
        for n, split in enumerate(['train', 'test'])
    ]
    notes = [dict(image_id=n, caption='a', bbox=[1, 1, 4, 4]) for n in range(2)]
    file = write(tmp_path / 'a.json', json.dumps(dict(images=images, annotations=notes)))
    for name in ('0.jpg', '1.jpg', 'images/0.png', 'images/1.png'):
        write(tmp_path / name, JPEG)
    assert photos(build('GroundingDataset', file)) == {0}
    assert photos(build('ImageCaptionDataset', file)) == {0}
    rows = [
        dict(caption_0='a', caption_1='b', image_0=n, image_1=n, split=split)
        for n, split in (('0', 'val'), ('1', 'test'))
    ]
    file = write_lines(tmp_path / 'examples.jsonl', rows)
    assert photos(build('WinogroundDataset', file, split='test')) == {1}


def expected_held_out(count, ratio):
    """The rule that the manual states. A change to it would move photos in users' resumed runs."""
    hashes = [hashlib.blake2b(f'{n}.jpg'.encode(), digest_size=8).digest() for n in range(count)]
    order = sorted(range(count), key=lambda n: int.from_bytes(hashes[n], 'little'))
    return set(order[: round(ratio * count)])


@each_task
def test_val_ratio_holds_out_the_same_whole_photos_everywhere(tmp_path, kind):
    rows = [make_row(kind, f'{n}.jpg', text=text) for n in range(40) for text in 'ab']
    held_out = expected_held_out(40, 0.25)
    assert len(held_out) == 10
    file = write_data(tmp_path / 'here', rows)
    assert photos(build(kind, file, val_ratio=0.25)) == set(range(40)) - held_out
    assert photos(build(kind, file, val_ratio=0.25, test_mode=True)) == held_out

    rows += [make_row(kind, f'{n}.jpg') for n in range(40, 50)]
    random.Random(0).shuffle(rows)
    moved = write_data(tmp_path / 'else/where', rows)
    assert photos(build(kind, moved, val_ratio=0.25, split='val')) == expected_held_out(50, 0.25)


def test_a_folder_of_captions_is_divided_alike_wherever_it_lies(tmp_path):
    for n in range(20):
        write(tmp_path / f'a/{n}.jpg', JPEG)
        write(tmp_path / f'a/{n}.txt', 'one\ntwo')
    for folder in (tmp_path / 'a', shutil.copytree(tmp_path / 'a', tmp_path / 'b/c')):
        data = build('RetrievalDataset', '', data_root=str(folder), val_ratio=0.3)
        assert photos(data) == expected_held_out(20, 0.3)


def test_val_ratio_uses_the_index_that_is_there(tmp_path, monkeypatch):
    monkeypatch.setenv('VLC_MM_CACHE', str(tmp_path / 'cache'))
    file = write_splits(tmp_path, 'ImageCaptionDataset', [None] * 9)
    whole = build('ImageCaptionDataset', file)
    written = whole.index.path.stat().st_mtime_ns
    part = build('ImageCaptionDataset', file, val_ratio=0.5)
    assert len(part) < len(whole)
    assert (part.index.path, part.index.path.stat().st_mtime_ns) == (whole.index.path, written)


@pytest.mark.parametrize('ratio', [1e-9, 1 - 1e-9])
def test_neither_side_is_empty(tmp_path, ratio):
    file = write_splits(tmp_path, 'GroundingDataset', [None] * 3)
    sides = [build('GroundingDataset', file, val_ratio=ratio, test_mode=m) for m in (False, True)]
    assert [len(side) for side in sides] == ([2, 1] if ratio < 0.5 else [1, 2])
    file = write_splits(tmp_path, 'GroundingDataset', [None, 'test'])
    with pytest.raises(InputError, match='two or more training photos'):
        build('GroundingDataset', file, val_ratio=ratio)


def test_val_ratio_spares_test_rows_and_yields_to_a_val_split(tmp_path):
    file = write_splits(tmp_path, 'VQADataset', ['train'] * 20 + ['test'] * 20)
    held_out = build('VQADataset', file, val_ratio=0.3, test_mode=True)
    assert photos(held_out) == expected_held_out(20, 0.3)
    with pytest.raises(InputError, match=r"no split 'val'\. Set val_ratio"):
        build('VQADataset', file, test_mode=True)
    file = write_splits(tmp_path, 'VQADataset', ['train'] * 20 + ['val'])
    training = build('VQADataset', file, val_ratio=0.3)
    assert len(training) == 20
    assert 'val_ratio=0.3 has no effect' in training.notes[0]


def test_no_photo_of_a_held_out_pair_is_trained_on(tmp_path):
    pairs = [[f'{n}.jpg', f'{(n + 1) % 30}.jpg'] for n in range(30)]
    file = write_data(tmp_path, [dict(images=pair, text='so', label=1) for pair in pairs])
    sides = [build('NLVRDataset', file, val_ratio=0.2, test_mode=mode) for mode in (False, True)]
    trained, scored = ({p for sample in side for p in sample['img_path']} for side in sides)
    assert trained and scored and not trained & scored
    assert f'unused has {30 - sum(map(len, sides))} annotation' in sides[0].notes[0]


def test_only_training_answers_are_counted_and_captions_known(tmp_path):
    rows = [make_row('VQADataset', f'{n}.jpg', answer=f'a{n}') for n in range(20)]
    file, trained = write_data(tmp_path, rows), set(range(20)) - expected_held_out(20, 0.3)
    assert set(build('VQADataset', file, val_ratio=0.3).answer_counts) == {f'a{n}' for n in trained}
    scored = build('CaptioningDataset', file, val_ratio=0.3, test_mode=True, train_file=file)
    assert len(scored.metainfo['training_captions']) == len(trained)


@pytest.mark.parametrize(
    ('kind', 'options', 'message'),
    [
        ('RefCOCOGrounding', dict(split='refcoco_val'), 'does not use split. The key is splits'),
        ('RefCOCOGrounding', dict(ann_file='a.jsonl'), 'does not use ann_file'),
        ('MMDetGrounding', dict(dataset={}, split='val'), 'does not use split'),
        ('KiloGramDataset', dict(ann_file='a.json'), 'does not use ann_file'),
        ('WinogroundDataset', dict(val_ratio=0.2), 'does not use val_ratio'),
        ('NLVRDataset', dict(filter_cfg=dict(min_size=32)), 'does not use filter_cfg'),
        ('GroundingDataset', dict(data_prefix=dict(img='photos')), 'does not use data_prefix.img'),
        ('VQADataset', dict(ann_file='a', hold_out=5, val_ratio=0.2), 'Set hold_out=0'),
        ('ImageCaptionDataset', dict(val_ratio=20), 'val_ratio is 20. Give a fraction'),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(kind, options, message):
    with pytest.raises(InputError, match=message):
        DATASETS.build(dict(type=kind, data_root='.', lazy_init=True, **options))


def test_caption_paths_may_be_relative_to_the_root_instead_of_the_prefix(tmp_path):
    write_data(tmp_path, [make_row('ImageCaptionDataset', 'images/0.jpg')])
    data = build('RetrievalDataset', 'labels.jsonl', data_root=str(tmp_path), data_prefix='images')
    assert data.get_data_info(0)['img_path'] == str(tmp_path / 'images/0.jpg')


@pytest.mark.parametrize('trained_kind', ['ImageCaptionDataset', 'GroundingDataset'])
@pytest.mark.parametrize('scored_kind', ['RetrievalDataset', 'GroundingDataset'])
def test_shared_photos_are_found_across_folders(tmp_path, trained_kind, scored_kind):
    names = ['pics/1.jpg', 'pics/2.jpg', 'COCO_train2014_000000000007.jpg', 'pics/4.jpg']
    file = write_data(tmp_path / 'a', [make_row('GroundingDataset', name) for name in names])
    training = [PhotoSet.from_dataset(build(trained_kind, file, indices=3))]
    # One path and one COCO id are shared. The others are a namesake, and beyond `indices`.
    names = ['../a/pics/1.jpg', '000000000007.jpg', 'pics/2.jpg', '../a/pics/4.jpg']
    (tmp_path / 'b').mkdir()
    file = write_data(tmp_path / 'b', [make_row('GroundingDataset', name) for name in names * 2])
    scored = [PhotoSet.from_dataset(build(scored_kind, file, test_mode=True))]
    assert describe_shared_photos(training, scored, 'val').startswith('2 of the 4 val photos')
    assert describe_shared_photos([], scored, 'val') is None
