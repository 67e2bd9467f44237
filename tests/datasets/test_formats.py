"""Every registered format, on a small file that is made here."""

import inspect
import json
import pickle
import re
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from mmpretrain.registry import DATASETS
from pyarrow import parquet

from tests.datasets.corpora import jpeg, write, write_tar
from tests.support import GROUNDING, ROOT
from vlc_mm import InputError
from vlc_mm.cli import main
from vlc_mm.datasets import (
    GroundingDataset,
    ImageCaptionDataset,
    KiloGramDataset,
    NLVRDataset,
    RefCOCOGrounding,
    VQADataset,
    held_out,
    index,
)
from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import detect_task, load_records
from vlc_mm.datasets.formats import FORMATS, Record
from vlc_mm.text.answer_lists import load_answers

NAMES = sorted(FORMATS.module_dict)
BOX = [1, 2, 3, 4]
COCO_PHOTO = 'val2014/COCO_val2014_000000000007.jpg'


def coco(image=(), **annotation):
    images = [dict(image, id=1, file_name='a.jpg')]
    return dict(images=images, annotations=[dict(annotation, id=5, image_id=1)])


def write_parquet(path):
    parquet.write_table(pa.table(dict(image=['a.jpg'], caption=['a cat'])), path)


VQA = {
    'val_questions.json': dict(questions=[dict(image_id=7, question_id=1, question='Who?')]),
    'val_annotations.json': dict(annotations=[dict(
        question_id=1, answers=[dict(answer='cat')], answer_type='other',
        multiple_choice_answer='cat',
    )]),
}  # fmt: skip
CAT = dict(image='a.jpg', text='a cat')
BOXED_CAT = dict(CAT, box=(1, 2, 4, 6))
# For each format: its files, of which the first is the one to read, and its first record.
SAMPLES = {
    'aokvqa': (
        {'a.json': [dict(split='val', image_id=7, question_id='q', question='Who?',
                         choices=['dog', 'cat'], correct_choice_idx=1, direct_answers=['cat'])]},
        dict(image='val2017/000000000007.jpg', text='Who?', fields=dict(
            question_id='q', choices=['dog', 'cat'], gt_choice=1, gt_answer=['cat'],
            difficult=False)),
    ),
    'caption_jsonl': ({'a.jsonl': dict(image='a.jpg', caption='a cat')}, CAT),
    'caption_list': ({'a.json': [['a.jpg', 'a cat']]}, CAT),
    'caption_table': ({'a.csv': 'image,caption,split\na.jpg,a cat,Val'}, dict(CAT, split='val')),
    'coco_captions': ({'a.json': coco(caption=' a cat\n')}, CAT),
    'coco_instances': (
        {'a.json': dict(coco(bbox=BOX, category_id=3), categories=[dict(id=3, name='a_cat')])},
        BOXED_CAT,
    ),
    'columnar': ({'a.parquet': write_parquet}, CAT),
    'conceptual_captions': (
        {'a.tsv': 'a cat\thttp://a.test/1', '00000/000000000.jpg': b''},
        dict(image='00000/000000000.jpg', text='a cat', url='http://a.test/1'),
    ),
    'flickr': ({'a.token': '12.jpg#0\ta cat'}, dict(CAT, image='12.jpg', url='flickr:12')),
    'folder': ({'': None, 'a.jpg': b'', 'a.txt': 'a cat\n'}, CAT),
    'gqa': (
        {'a.json': {'0': dict(imageId='7', question='Who?', answer='cat')}},
        dict(image='7.jpg', text='Who? cat'),
    ),
    'grounding_jsonl': ({'a.jsonl': dict(CAT, bbox=BOX)}, BOXED_CAT),
    'grounding_folder': (
        {'': None, 'metadata.jsonl': dict(file_name='a.jpg', text='a cat', bbox=BOX)}, BOXED_CAT,
    ),
    'grounding_table': ({'a.csv': 'image,text,x,y,w,h\na.jpg,a cat,1,2,3,4'}, BOXED_CAT),
    'karpathy': (
        {'a.json': dict(images=[dict(filename='a.jpg', split='val',
                                     sentences=[dict(raw='a cat')])])},
        dict(CAT, split='val'),
    ),
    'kilogram': (
        {'texts/part+color.json': dict(targets=['0'] * 10, images=list('0123456789'),
                                       texts=['cat#ears'] * 10)},
        dict(image='images/color/0.png', text='a cat with ears',
             fields=dict(subset='part+color', group='part+color 0', place=0)),
    ),
    'mdetr': (
        {'a.json': coco(dict(caption='a cat', height=8, width=9), bbox=BOX)},
        dict(BOXED_CAT, size=(8, 9)),
    ),
    'nlvr2': (
        {'dev.json': dict(identifier='dev-1-2-0', sentence='So.', label='True', left_url=''),
         'dev/dev-1-2-img0.png': b''},
        dict(images=('dev/dev-1-2-img0.png', 'dev/dev-1-2-img1.png'), text='So.',
             fields=dict(identifier='dev-1-2-0', gt_label=1)),
    ),
    'odvg': (
        {'a.jsonl': dict(filename='a.jpg', detection=dict(instances=[
            dict(bbox=[1, 2, 4, 6], label=0, category='a cat')]))},
        BOXED_CAT,
    ),
    'question_jsonl': (
        {'a.jsonl': dict(image='a.jpg', question='Who?', answer='cat')},
        dict(image='a.jpg', text='Who?', fields=dict(question_id=0, gt_answer=['cat'])),
    ),
    'refs': (
        {'refs(unc).p': pickle.dumps([dict(ann_id=5, split='val', sentences=[dict(sent='a cat')])]),
         'instances.json': coco(bbox=BOX, segmentation=[[1, 2, 4, 2, 4, 6], [1, 2]])},
        dict(BOXED_CAT, split='val', segmentation=[[1, 2, 4, 2, 4, 6]]),
    ),
    'sbu': (
        {'a.json': dict(image_urls=['http://a.test/a.jpg'], captions=['a cat']), 'a.jpg': b''},
        dict(CAT, url='http://a.test/a.jpg'),
    ),
    'tar_shards': (
        {'a.tar': lambda path: write_tar(path, dict(a=(jpeg(0), 'a cat', 'http://a.test')))},
        dict(image='a.tar/a.jpg', text='a cat', url='http://a.test'),
    ),
    'transvg': (
        {'a.pth': lambda path: torch.save([('a.jpg', '', BOX, 'a cat', [])], path)}, BOXED_CAT,
    ),
    'visual_genome': (
        {'a.json': [dict(id=7, regions=[dict(phrase='a cat')])], 'image_data.json': []},
        dict(CAT, image='7.jpg'),
    ),
    'vqa': (VQA, dict(image=COCO_PHOTO, text='Who?', fields=dict(
        coco_id=7, question_id=1, gt_answer=['cat'], answer_type='other', consensus='cat'))),
    'vqa_captions': (VQA, dict(image=COCO_PHOTO, text='Who? cat')),
    'winoground': (
        {'a.jsonl': dict(image_0='a', image_1='b', caption_0='a cat', caption_1='a dog')},
        dict(CAT, image='a.png', fields=dict(group=0, subset='', place=0)),
    ),
}  # fmt: skip


def write_sample(folder, name):
    assert name in SAMPLES, f'Add a sample of the format {name!r} to SAMPLES.'
    files = SAMPLES[name][0]
    for file, content in files.items():
        if callable(content):
            content(folder / file)
        elif content is not None:
            write(folder / file, content)
    return folder / next(iter(files))


def task_of(name):
    return FORMATS.get(name).tasks[0]


@pytest.mark.parametrize('name', NAMES)
def test_each_format_reads_its_sample_whether_named_or_detected(tmp_path, name):
    path = write_sample(tmp_path, name)
    named, detected = (AnnotationSource(path, str(tmp_path), format=f) for f in (name, None))
    records = load_records(named, task_of(name))
    assert (load_records(detected, task_of(name)), detected.layout) == (records, named.layout)
    assert named.problems == [] and all(type(record) is Record for record in records)
    records[0].image = records[0].image.removeprefix(f'{tmp_path}/')
    expected = SAMPLES[name][1]
    assert {key: getattr(records[0], key) for key in expected} == expected
    assert detect_task(named) == task_of(name)
    assert detect_task(detected) == ('captions' if name == 'vqa' else task_of(name))


@pytest.mark.slow
@pytest.mark.filterwarnings('ignore:The folder')
@pytest.mark.parametrize('name', NAMES)
def test_a_format_forced_on_any_other_file_gives_a_report(tmp_path, capsys, name):
    paths = [write(tmp_path / 'empty.json', ''), write(tmp_path / 'number.json', '1')]
    for other in NAMES:
        (tmp_path / other).mkdir()
        paths.append(write_sample(tmp_path / other, other))
    for path in paths:
        status = main(['check-data', str(path), '--format', name, '--no-images', '--json'])
        report = json.loads(capsys.readouterr().out)
        assert (report['task'], status) == (task_of(name), int(bool(report['problems'])))
        assert report['samples'] or str(path.parent) in report['problems'][0]
        assert not (path.is_relative_to(tmp_path / name) and status)


@pytest.mark.parametrize('name', NAMES)
def test_its_reference_entry_configures_a_dataset_of_its_task(name):
    entry = inspect.getdoc(FORMATS.get(name))
    [code] = re.findall('```python\n(.*?)```', entry, re.DOTALL)
    dataset = DATASETS.build(dict(eval(code), lazy_init=True))
    assert dataset.task == task_of(name)


@pytest.mark.parametrize(
    'name',
    [
        *('caption_jsonl', 'caption_list', 'caption_table', 'flickr', 'coco_instances'),
        *('grounding_jsonl', 'grounding_table', 'question_jsonl', 'nlvr2'),
    ],
)
def test_the_sample_in_its_reference_entry_is_detected_and_read(tmp_path, name):
    entry = inspect.getdoc(FORMATS.get(name))
    [sample] = re.findall('```(?:json|text)\n(.*?)```', entry, re.DOTALL)
    file = 'own.jsonl' if name == 'nlvr2' else re.search("ann_file='(.*?)'", entry)[1]
    path = write(tmp_path / file, sample)
    records = load_records(AnnotationSource(path), task_of(name))
    assert records
    assert records == load_records(AnnotationSource(path, format=name), task_of(name))
    assert detect_task(AnnotationSource(path)) == task_of(name)


def test_a_wrong_name_lists_the_right_ones(tmp_path, command):
    file = str(write_sample(tmp_path, 'coco_captions'))
    choices = 'Choose one of coco_instances, grounding_folder, [a-z_, ]*, refs, transvg'
    with pytest.raises(InputError, match=f"no format 'yolo'. {choices}; or add it"):
        GroundingDataset(file, format='yolo')
    with pytest.raises(InputError, match=f"'karpathy' is for captions, not grounding. {choices}"):
        GroundingDataset(file, format='karpathy')
    for dataset in (VQADataset, NLVRDataset, ImageCaptionDataset):
        with pytest.raises(InputError, match="'mdetr' is for grounding"):
            dataset(file, format='mdetr')
    assert ', '.join(NAMES) in command(f'check-data {file} --format yolo', 2)[1][-1]
    assert 'drop --format' in command(f'check-data {GROUNDING} --format refs', 2)[1][-1]


def test_a_named_format_overrides_the_suffix(tmp_path):
    write(tmp_path / 'a.jpg', jpeg(0))
    file = str(write(tmp_path / 'a.dat', dict(CAT, bbox=BOX)))
    assert GroundingDataset(file, format='grounding_jsonl')[0]['text'] == 'a cat'
    with pytest.raises(InputError, match=r'unknown suffix.*\.jsonl.*name its format'):
        GroundingDataset(file)


def test_refcoco_looks_only_for_the_named_layout(scenes):
    assert len(RefCOCOGrounding(str(scenes), 'refcoco_val', format='refs'))
    with pytest.raises(InputError, match='has no refcoco_val'):
        RefCOCOGrounding(str(scenes), 'refcoco_val', format='mdetr')


def test_a_kilogram_game_must_start_with_its_target(tmp_path):
    file = write_sample(tmp_path, 'kilogram')
    for number in range(10):
        write(tmp_path / f'images/color/{number}.png', jpeg(0))
    game = KiloGramDataset('part+color', data_root=str(tmp_path))
    expected = [(n, str(tmp_path / f'images/color/{n}.png')) for n in range(10)]
    assert [(sample['place'], sample['img_path']) for sample in game] == expected
    write(file, dict(json.loads(file.read_text()), targets=['1'] * 10))
    with pytest.raises(InputError, match='row 0 does not start a game'):
        KiloGramDataset('part+color', data_root=str(tmp_path))


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le'])
@pytest.mark.parametrize('mark', ['', '\ufeff'])
def test_every_text_file_may_be_in_any_unicode_encoding(tmp_path, encoding, mark):
    def encoded(text):
        return (mark + text).encode(encoding)

    for name, text in (
        ('a.csv', 'image,caption\r\nx\\a.jpg,café\r\n'),
        ('a.jsonl', '{"image": "x/a.jpg", "caption": "café"}'),
        ('a.json', '[["x/a.jpg", "café"]]'),
    ):
        [record] = load_records(AnnotationSource(write(tmp_path / name, encoded(text))), 'captions')
        assert (record.image, record.text) == ('x/a.jpg', 'café')
    for name, text in (('answers.txt', 'yes\r\ncafé\r\n'), ('answers.json', '["yes", "café"]')):
        assert load_answers(write(tmp_path / name, encoded(text))) == ['yes', 'café']


def test_indexes_keep_the_names_that_the_release_gave_them():
    plain = AnnotationSource(Path('/absent/a.csv'), '/absent')
    full = AnnotationSource(plain.path, '/absent/images', Path('/absent/info.json'), '{row}.jpg')
    assert index.open_index(plain).path.name == '3484ac1a61d61430.v1.index'
    assert index.open_index(full, 8).path.name == 'cebdf9ffa8ecde49.v1.index'
    assert held_out._index_photos('/absent/a.csv').path.name == '7b2efb21bc53ff77.v1.index'


def test_an_index_that_the_release_wrote_is_reused(tmp_path, monkeypatch):
    file = write_sample(tmp_path, 'coco_captions')
    source = AnnotationSource(file, str(tmp_path))
    path = index.open_index(source).path
    with tarfile.open(ROOT / 'tests/released/examples_8a01c09.tar.xz') as archive:
        [member] = [entry for entry in archive if entry.name.endswith('test_captions.index')]
        released = archive.extractfile(member).read()
    # Its footer names the files that it was made from, so point that at the file here.
    start = len(released) - 8 - int.from_bytes(released[-8:], 'little')
    footer = json.loads(released[start:-8])
    footer['watched'] = {str(file): [file.stat().st_size, file.stat().st_mtime_ns]}
    encoded = json.dumps(footer).encode()
    path.write_bytes(released[:start] + encoded + len(encoded).to_bytes(8, 'little'))
    monkeypatch.setattr(index, '_Writer', None)
    monkeypatch.setattr('vlc_mm.datasets.annotations.text_files.open_text', None)
    reused = ImageCaptionDataset(str(file), lazy_init=True).open_index()
    assert len(reused) == footer['samples'] > 1


def test_a_named_format_has_an_index_of_its_own(tmp_path):
    file = str(write(tmp_path / 'a.tsv', '1.jpg#0\ttitle\nimage\tcaption\na.jpg\ta cat\n'))
    for format, expected in [(None, 'title'), ('caption_table', 'a cat')] * 2:
        assert (
            ImageCaptionDataset(file, format=format, lazy_init=True).open_index()[0].text
            == expected
        )
