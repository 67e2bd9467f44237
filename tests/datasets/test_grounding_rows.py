"""Grounding files with one row for each sample (JSON Lines, CSV, Parquet), and their faults."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tests.datasets.box_files import GroundingDataset, write_csv, write_json
from tests.datasets.grounding_checks import BOX, CORNERS, SIZE, check, read
from tests.datasets.grounding_checks import blank_photos as blank_photos
from tests.support import write_lines
from vlc_mm import InputError
from vlc_mm.datasets import ImageCaptionDataset, LoadPhoto
from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import detect_task


def test_every_faulty_row_is_listed_and_training_names_the_first():
    good = dict(image='a.jpg', text='cat', bbox=BOX)
    changes = [
        {},
        dict(bbox=[1, 1, 0, 9]),
        dict(text=''),
        {},
        dict(bbox=None),
        dict(bbox=[500] * 4),
    ]
    path = write_lines(Path('a.jsonl'), [good | change for change in changes])
    Path(path).write_text(Path(path).read_text() + '{"image"\n' + json.dumps(good))
    records, problems, _ = check(path)
    assert len(records) == 3
    assert [problem[:15] for problem in problems] == [f'a.jsonl, line {n}' for n in (2, 3, 5, 6, 7)]
    with pytest.raises(InputError, match=r'^a\.jsonl, line 2.*check-data lists'):
        GroundingDataset(path)


def test_bad_boxes_in_tables_do_not_pass_as_captions():
    row = dict(image='a.jpg', text='cat', bbox=[500, 500, -5, 0])
    parquet.write_table(pa.Table.from_pylist([row]), 'a.parquet')
    columns = dict(image='a.jpg', text='cat', x=500, y=500, width=-5, height=0)
    write_json(Path('a.json'), [row])
    write_csv(Path('a.csv'), [columns])
    write_lines(Path('a.jsonl'), [dict(image='a.jpg', text='cat', box=row['bbox'])])
    for path in ('a.parquet', 'a.json', 'a.csv', 'a.jsonl'):
        assert detect_task(AnnotationSource(Path(path))) == 'grounding'
        assert '[500, 500, -5, 0] has no area' in check(path)[1][0]


def test_boxes_are_noticed_after_a_faulty_first_row():
    good = json.dumps(dict(image='a.jpg', text='cat', bbox=BOX))
    for first in ('{"image": "a.jpg", "text": "dog"}', '{"image": "a.j'):
        Path('a.jsonl').write_text(f'{first}\n{good}')
        assert detect_task(AnnotationSource(Path('a.jsonl'))) == 'grounding'


@pytest.mark.parametrize('labels', ['.', 'labels'])
def test_yolo_labels_are_not_captions(tmp_path, labels):
    Path(labels).mkdir(exist_ok=True)
    Path(labels, 'a.txt').write_text('')
    Path(labels, 'b.txt').write_text('3 0.5 0.25 1 1e-2\n')
    for dataset in (ImageCaptionDataset, GroundingDataset):
        with pytest.raises(InputError, match=r'b\.txt holds YOLO labels.*as COCO'):
            dataset(str(tmp_path))


def test_a_rows_size_is_the_photos_unless_it_is_the_boxes():
    def load(**size):
        path = write_lines(Path('a.jsonl'), [dict(image='a.jpg', text='cat', bbox=BOX, **size)])
        return LoadPhoto()(GroundingDataset(path)[0])['ori_shape']

    with pytest.raises(InputError, match='is 80 x 60, but was annotated at 160 x 120'):
        load(width=160, height=120)
    assert load(width=30, height=15) == (60, 80)
    exif = Image.Exif()
    exif[274] = 6
    Image.new('RGB', (80, 60)).save('a.jpg', exif=exif)
    assert (load(**SIZE), load()) == ((60, 80), (80, 60))


def test_rows_of_one_text_are_merged_on_request():
    boxes = (BOX, [0, 0, 9, 9], BOX)
    rows = [dict(image='a.jpg', text='two cats', bbox=box) for box in boxes]
    path = write_lines(Path('a.jsonl'), [*rows, dict(rows[0], image='b.jpg')])
    separate = GroundingDataset(path, negatives=3)
    assert len(separate) == 4 and 'set merge_rows=True' in separate.notes[1]
    assert separate.notes[2].startswith('negatives: no effect')
    assert list(read(path, merge_rows=True).values()) == [[CORNERS, [0, 0, 9, 9]], [CORNERS]]


def test_a_table_of_classes_is_a_detection_file():
    corners = dict(zip(('xmin', 'ymin', 'xmax', 'ymax'), CORNERS, strict=True))
    rows = [{'filename': f'{photo}.jpg', **SIZE, 'class': name, **corners}
            for photo, name in (('a', 'cat'), ('b', 'dog'), ('a', 'Cat'))]  # fmt: skip
    assert list(read(write_csv(Path('a.csv'), rows)).values()) == [[CORNERS] * 2, [], [CORNERS], []]


def test_the_output_of_ground_finds_its_photos_from_the_working_folder():
    Path('runs/today').mkdir(parents=True)
    row = dict(image='a.jpg', text='cat', box=CORNERS, score=0.4)
    path = write_lines(Path('runs/today/found.jsonl'), [row])
    assert read(path, test_mode=True) == {('a.jpg', 'cat'): [CORNERS]}
    with pytest.raises(InputError, match='No image can be read'):
        read(path, data_prefix='runs')


def test_a_hugging_face_folder_names_its_splits():
    for split, name in (('train', 'a.jpg'), ('validation', 'b.jpg')):
        Path('pets', split).mkdir(parents=True)
        Path(name).rename(f'pets/{split}/{name}')
        row = dict(file_name=name, objects=dict(bbox=[BOX], categories=[0]))
        write_lines(Path('pets', split, 'metadata.jsonl'), [row])
    assert read('pets', label_map=['cat']) == {('a.jpg', 'cat'): [CORNERS]}
    assert read('pets', label_map=['cat'], test_mode=True) == {('b.jpg', 'cat'): [CORNERS]}


def test_jxu124s_refcoco_names_its_photo_in_the_image_info():
    row = dict(
        file_name='a_16.jpg', image_path='coco/train2014/a.jpg', bbox=CORNERS, category_id=1,
        raw_image_info=json.dumps(dict(file_name='a.jpg', **SIZE)), captions=['cat', 'pet'],
        sentences=[dict(raw='Cat', sent='cat'), dict(raw='Pet', sent='pet')],
    )  # fmt: skip
    parquet.write_table(pa.Table.from_pylist([row]), 'a.parquet')
    expected = {('a.jpg', 'cat'): [CORNERS], ('a.jpg', 'pet'): [CORNERS]}
    assert read('a.parquet', box_format='xyxy') == expected


def test_parquet_with_embedded_photos_and_class_names():
    image = dict(bytes=Path('a.jpg').read_bytes(), path='a.jpg')
    table = pa.Table.from_pylist([dict(image=image, objects=dict(bbox=[BOX], category=[1]))])
    category = dict(names=['cat', 'dog'], _type='ClassLabel')
    features = dict(info=dict(features=dict(objects=dict(feature=dict(category=category)))))
    table = table.replace_schema_metadata(dict(huggingface=json.dumps(features)))
    parquet.write_table(table, 'a.parquet')
    assert detect_task(AnnotationSource(Path('a.parquet'))) == 'grounding'
    dog, cat = GroundingDataset('a.parquet')
    assert (dog['text'], dog['gt_bboxes'].tolist(), cat['text']) == ('dog', [CORNERS], 'cat')
    assert Path(dog['img_path']).read_bytes() == image['bytes']


@pytest.mark.parametrize('other', ['cafe\u0301', 'Café.', 'ｃａｆé', 'café\u200b'])
def test_another_spelling_of_a_category_is_not_its_negative(other):
    rows = [dict(image=f'{n}.jpg', label=c, bbox=BOX) for n, c in [('a', 'café'), ('b', other)]]
    expected = {('a.jpg', 'café'): [CORNERS], ('b.jpg', 'café'): [CORNERS]}
    assert read(write_json(Path('a.json'), rows)) == expected


def test_crowds_among_a_rows_objects_are_no_targets():
    objects = dict(bbox=[BOX, [0, 0, 50, 50]], category=['cat', 'cat'], iscrowd=[0, 1])
    path = write_json(Path('a.json'), [dict(image='a.jpg', objects=objects)])
    assert read(path) == {('a.jpg', 'cat'): [CORNERS]}


@pytest.mark.parametrize(
    ('columns', 'cells', 'message'),
    [
        ('text;x;y;w;h', 'cat;1.200;20;30;15,5', '1.200 may be above a thousand'),
        ('text;x;y;w;h', 'cat;1,200;20;30;15', '1,200 may be above a thousand'),
        ('text;bbox;width;height', f'cat;{BOX};2.000;1.600', "'2.000' and '1.600', not pixels"),
        ('text;bbox;found', f'cat;{BOX};FALSCH', '"found" is \'FALSCH\', not true or false'),
        ('class;bbox', f'nan;{BOX}', 'the category is empty'),
    ],
)
def test_a_doubtful_cell_is_refused(columns, cells, message):
    Path('a.csv').write_text(f'image;{columns}\na.jpg;{cells}\n')
    with pytest.raises(InputError, match=f'line 2: .*{message}'):
        read('a.csv')


def test_a_size_may_have_an_exponent():
    Path('a.csv').write_text(f'image;text;bbox;width;height\na.jpg;cat;{BOX};8.000E+01;60.000\n')
    assert check('a.csv')[0][0].size == (60, 80)


def test_every_column_is_read_or_named():
    Path('a.csv').write_text(
        'image,text,text2,x,y,w,h,angle,width,found\n'
        'a.jpg,cat,kitten,10.000,20.000,30.000,15.000,9,80,1.0\n'
        'a.jpg,dog,,10,20,30,15,9,80,0.0\n'
    )
    boxes = {text: boxes for (_, text), boxes in read('a.csv').items()}
    assert boxes == dict(cat=[CORNERS], kitten=[CORNERS], dog=[])
    assert 'the column(s) angle, width are not used' in check('a.csv')[2]


def test_lists_that_may_be_pairs_get_a_warning():
    row = dict(image='a.jpg', text=['cat', 'dog'], bbox=[BOX, [0, 0, 9, 9]])
    assert '1 row(s) have as many texts as boxes' in check(write_json(Path('a.json'), [row]))[2]


def test_a_phrase_is_whole_words_or_a_span_of_whole_numbers():
    phrases = [dict(text='man', bbox=BOX), dict(span=[2.0, '7'], bbox=BOX)]
    phrases.append(dict(span=[3, 8], bbox=BOX))
    row = dict(image='a.jpg', text='a woman, a man', phrases=phrases)
    [record], _, notes = check(write_json(Path('a.json'), [row]))
    assert [span for span, _ in record.phrases] == [(11, 14), (2, 7), (3, 8)]
    assert '1 phrase(s) start or end inside a word' in notes
