import csv
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tests.support import pairs, write_lines
from vlc_mm import InputError
from vlc_mm.datasets import ImageCaptionDataset
from vlc_mm.datasets.index import CaptionIndex

EXPECTED = [('x/a.jpg', 'A café, "open"'), ('b.jpg', 'Two dogs')]
CSV = 'image,caption\nx/a.jpg,"A café, ""open"""\nb.jpg,Two dogs\n'
SPELLINGS = {
    'plain': CSV.encode(),
    'BOM and CRLF': CSV.replace('\n', '\r\n').encode('utf-8-sig'),
    'UTF-16': CSV.encode('utf-16'),
    'title and blank rows': ('My captions\n\n' + CSV.replace('\nb', '\n,\n\nb')).encode(),
    'Windows paths': CSV.replace('/', '\\').encode(),
    'semicolons': 'Text;File Name\n"A café, ""open""";x/a.jpg\nTwo dogs;b.jpg'.encode(),
    'tabs': 'image\tcaption\nx/a.jpg\tA café, "open"\nb.jpg\tTwo dogs\n'.encode(),
}


@pytest.mark.parametrize('content', SPELLINGS.values(), ids=SPELLINGS)
def test_tables_read_the_same(tmp_path, content):
    (tmp_path / 'pairs.csv').write_bytes(content)
    assert pairs(tmp_path / 'pairs.csv') == EXPECTED


def test_json_lines_with_one_caption_or_several(tmp_path):
    rows = [dict(image='a.jpg', caption=['one', 'two']), dict(Image='b.jpg', text='three')]
    assert pairs(write_lines(tmp_path / 'pairs.jsonl', rows)) == [
        ('a.jpg', 'one'),
        ('a.jpg', 'two'),
        ('b.jpg', 'three'),
    ]


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('a.csv', b'image,caption\na.jpg,one\nb.jpg,\n', 'line 3: the text is empty'),
        ('a.csv', b'image,caption\na.jpg,one, two\n', 'line 2 has 3 fields.*quotes'),
        ('a.csv', b'image,caption\na.jpg,"one\nb.jpg,two\n', 'line 2 has a stray quotation'),
        ('a.csv', b'image,caption\na.jpg,caf\xe9\n', 'line 2 is not UTF-8'),
        ('a.csv', b'a.jpg,one\n', 'no header'),
        ('a.tsv', b'image\tcaption\na.jpg\t"Stop\nb.jpg\t24"\n', 'line 2 opens a quotation'),
        ('a.csv', b'file,path,caption\na,b,c\n', 'has both'),
        ('a.jsonl', b'{"image": "a", "text": "b"}\n{"image"\n', 'line 2 is not valid JSON'),
        ('a.jsonl', b'{"text": "b"}', 'line 1 has no "image"'),
        ('a.json', b'{"a": 1}\n{"a": 2}', r'\.jsonl'),
        ('a.json', b'{}', 'as in COCO'),
        ('a.json', b'[]', 'holds no captions'),
        ('a.json', b'[1]', 'record 0'),
        ('a.json', b'{"images": [], "annotations": [{"id": 7, "image_id": 1}]}', 'annotation 7'),
        ('a.jsonl', b'[\n{}]', 'line 1 starts a JSON list'),
        ('a.json', b'', 'is empty'),
        ('a.xlsx', b'', 'unknown suffix'),
    ],
)
def test_bad_files_name_the_record(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f'{name}.*{message}'):
        ImageCaptionDataset(str(tmp_path / name), test_mode=True)


def test_cocos_real_file(real_data):
    root, file = real_data / 'coco-tiny', 'annotations/captions_val2017.json'
    data = ImageCaptionDataset(file, str(root), 'val2017')
    coco = json.loads((root / file).read_text())
    names = {image['id']: image['file_name'] for image in coco['images']}
    expected = [
        (str(root / 'val2017' / names[a['image_id']]), a['caption'].strip())
        for a in coco['annotations']
    ]
    assert [(data[i]['img_path'], data[i]['text']) for i in range(len(data))] == expected


@pytest.mark.parametrize('test_mode', [False, True])
def test_a_false_text_is_never_true_of_the_image(tmp_path, test_mode):
    Image.new('RGB', (4, 4)).save(tmp_path / 'a.jpg')
    captions = {'a.jpg': ['a1', 'shared'], './a.jpg': ['a2'], 'b.jpg': ['b1', 'b2', 'shared']}
    rows = [dict(image=image, caption=texts) for image, texts in captions.items()]
    data = ImageCaptionDataset(write_lines(tmp_path / 'pairs.jsonl', rows), test_mode=test_mode)
    for index in range(len(data)):
        drawn = {data[index]['false_text'] for _ in range(40)}
        assert drawn <= ({'b1', 'b2'} if index < 3 else {'a1', 'a2'})
        assert len(drawn) == (1 if test_mode else 2)


def test_missing_files_name_the_layout(tmp_path):
    with pytest.raises(InputError, match=r'data root .*nowhere.*captions\.json.*nowhere/train2017'):
        ImageCaptionDataset('captions.json', str(tmp_path / 'nowhere'), 'train2017')
    (tmp_path / 'pairs.jsonl').write_text(json.dumps(dict(image='a.jpg', caption='x')))
    with pytest.raises(InputError, match=r'a\.jpg does not exist'):
        ImageCaptionDataset('pairs.jsonl', str(tmp_path))


def dirty_file(folder, empty):
    Image.new('RGB', (4, 4)).save(folder / 'a.jpg')
    texts = [''] * empty + ['x'] * (20 - empty)
    return write_lines(folder / f'{empty}.jsonl', [dict(image='a.jpg', caption=t) for t in texts])


def test_training_leaves_out_a_few_unusable_records_and_testing_none(tmp_path):
    data = ImageCaptionDataset(dirty_file(tmp_path, 2))
    assert len(data) == 18
    assert 'left out 2 unusable record(s), such as' in data.notes[0]
    with pytest.raises(InputError, match=r'line 1: the text is empty.*3 of 20 records'):
        ImageCaptionDataset(dirty_file(tmp_path, 3))
    with pytest.raises(InputError, match='line 1: the text is empty'):
        ImageCaptionDataset(dirty_file(tmp_path, 2), test_mode=True)


def test_an_endless_caption_is_cut_and_half_an_emoji_replaced(tmp_path):
    Image.new('RGB', (4, 4)).save(tmp_path / 'a.jpg')
    (tmp_path / 'a.csv').write_text(f'image,caption\na.jpg,{"word " * 100_000}\n')
    data = ImageCaptionDataset(str(tmp_path / 'a.csv'))
    assert len(data[0]['text']) == 2000
    assert 'cut 1 caption(s) to 2000 characters.' in data.notes
    file = write_lines(tmp_path / 'a.jsonl', [dict(image='a.jpg', caption='sun \ud83d')])
    assert ImageCaptionDataset(file)[0]['text'] == 'sun ?'


def test_subsets_are_mmengines(scenes):
    options = dict(data_root=str(scenes), data_prefix='train2014')
    data = ImageCaptionDataset('annotations/captions_train.json', **options)
    texts = [record['text'] for record in data.load_data_list()]
    for indices, expected in ((3, texts[:3]), (-2, texts[-2:]), ([5, -1], [texts[5], texts[-1]])):
        built = ImageCaptionDataset('annotations/captions_train.json', indices=indices, **options)
        for subset in (built, data.get_subset(indices)):
            assert [record['text'] for record in subset.load_data_list()] == expected
    assert len(data) == 72


def test_a_split_column_keeps_validation_rows_out_of_training(tmp_path):
    Image.new('RGB', (4, 4)).save(tmp_path / 'a.jpg')
    (tmp_path / 'a.csv').write_text('image,caption,Split\na.jpg,x,\na.jpg,y,val\na.jpg,z,test')
    for options, text in (({}, 'x'), (dict(test_mode=True), 'y'), (dict(split='test'), 'z')):
        data = ImageCaptionDataset(str(tmp_path / 'a.csv'), **options)
        assert [record['text'] for record in data.load_data_list()] == [text]


def test_a_path_from_a_windows_drive_is_found_by_its_end(tmp_path):
    (tmp_path / 'photos').mkdir()
    for path in (tmp_path / 'a.jpg', tmp_path / 'photos/a.jpg'):
        Image.new('RGB', (4, 4)).save(path)
    file = write_lines(tmp_path / 'a.jsonl', [dict(image=r'C:\me\photos\a.jpg', caption='x')])
    assert ImageCaptionDataset(file)[0]['img_path'] == str(tmp_path / 'photos/a.jpg')


@pytest.mark.parametrize(
    'cell',
    [
        str(["a dog's bed", 'a "red" mat, torn']),
        str(("a dog's bed", 'a "red" mat, torn')),
        str(np.array(["a dog's bed", 'a "red" mat, torn'])),
        json.dumps(["a dog's bed", 'a "red" mat, torn']),
    ],
)
def test_a_printed_list_gives_each_of_its_captions(tmp_path, cell):
    rows = [dict(image='a.jpg', caption=cell), dict(image='b.jpg', caption='[sic] a "cat" [1]')]
    with open(tmp_path / 'a.csv', 'w', newline='') as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / 'a.parquet')
    write_lines(tmp_path / 'a.jsonl', rows)
    for name in ('a.csv', 'a.parquet', 'a.jsonl'):
        texts = [text for _, text in pairs(tmp_path / name)]
        assert texts == ["a dog's bed", 'a "red" mat, torn', '[sic] a "cat" [1]']


@pytest.mark.parametrize(
    'header',
    [
        'image,caption,caption2,caption3',
        'image,Caption 1,Caption 2,Caption 3',
        'image,text,text.1,text.2',
        'image,caption_0,caption_1,caption_2',
    ],
)
def test_numbered_columns_are_all_captions(tmp_path, header):
    (tmp_path / 'a.csv').write_text(f'{header}\na.jpg,v,w,x\nb.jpg,y,,z\n')
    assert [text for _, text in pairs(tmp_path / 'a.csv')] == list('vwxyz')


def test_a_title_is_the_caption_only_where_there_is_no_other(tmp_path):
    (tmp_path / 'a.tsv').write_text('filepath\ttitle\nx.jpg\ta boat\n')
    assert pairs(tmp_path / 'a.tsv') == [('x.jpg', 'a boat')]
    (tmp_path / 'b.csv').write_text('file,title,description\nx.jpg,IMG 1,a boat\n')
    assert pairs(tmp_path / 'b.csv') == [('x.jpg', 'a boat')]


def test_a_value_under_no_name_is_refused_unless_it_is_an_index(tmp_path):
    (tmp_path / 'a.csv').write_text(',image,caption,,\n0,a.jpg,a boat,,\n')
    assert pairs(tmp_path / 'a.csv') == [('a.jpg', 'a boat')]
    (tmp_path / 'a.csv').write_text('image,caption,,\na.jpg,a boat,,\nb.jpg,a ship, far out,\n')
    with pytest.raises(InputError, match=r"line 3 has 'far out' in a column with no name.*quotes"):
        pairs(tmp_path / 'a.csv')


def test_tab_separated_text_may_have_quotes_or_no_quoting(tmp_path):
    lines = ['"Exit" on a door', '"Sale on a van', 'a 7" record', '"two\nlines, ""quoted"""', '"Go']
    rows = ''.join(f'{n}.jpg\t{line}\n' for n, line in enumerate(lines))
    (tmp_path / 'a.tsv').write_text(f'image\tcaption\n{rows}')
    lines[3] = 'two\nlines, "quoted"'
    assert pairs(tmp_path / 'a.tsv') == [(f'{n}.jpg', line) for n, line in enumerate(lines)]


def test_a_faulty_first_line_does_not_hide_flickrs_format(tmp_path):
    rest = ''.join(f'7.jpg#{n}\tboat {n}\n' for n in (1, 2))
    (tmp_path / 'a.token').write_text(f'7.jpg#0  boat 0\n{rest}')
    assert pairs(tmp_path / 'a.token') == [('7.jpg', f'boat {n}') for n in range(3)]
    (tmp_path / 'b.token').write_text(f'7.jpg boat 0\n{rest}')
    index = ImageCaptionDataset(str(tmp_path / 'b.token'), lazy_init=True).open_index()
    [problem] = index.metadata['problems']
    assert len(index) == 2 and 'line 1 is not NAME#NUMBER' in problem


@pytest.mark.parametrize('start', [r'\\server\share', r'\\?\D:\me', r'\\?\UNC\server\share'])
def test_a_path_on_a_windows_share_is_found_by_its_end(tmp_path, start):
    (tmp_path / 'photos').mkdir()
    Image.new('RGB', (4, 4)).save(tmp_path / 'photos/a.jpg')
    rows = [dict(image=rf'{start}\photos\a.jpg', caption='x')]
    file = write_lines(tmp_path / 'a.jsonl', rows)
    assert ImageCaptionDataset(file)[0]['img_path'] == str(tmp_path / 'photos/a.jpg')


@pytest.mark.parametrize('name', ['metadata.jsonl', 'metadata.csv', 'metadata.parquet'])
def test_hugging_faces_image_folder_gives_captions_and_splits(tmp_path, name):
    for split in ('train', 'validation'):
        (tmp_path / split / 'boats').mkdir(parents=True)
        Image.new('RGB', (4, 4)).save(tmp_path / split / 'boats/1.jpg')
        rows, file = [dict(file_name='boats/1.jpg', text=f'{split} boat')], tmp_path / split / name
        if name.endswith('parquet'):
            parquet.write_table(pa.Table.from_pylist(rows), file)
        elif name.endswith('csv'):
            file.write_text(f'file_name,text\nboats/1.jpg,{split} boat\n')
        else:
            write_lines(file, rows)
    for test_mode, split in ((False, 'train'), (True, 'validation')):
        for folder in (tmp_path, tmp_path / split):
            [sample] = ImageCaptionDataset(str(folder), test_mode=test_mode).load_data_list()
            assert sample['text'] == f'{split} boat'
            assert sample['img_path'] == str(tmp_path / split / 'boats/1.jpg')


def test_an_index_from_before_a_reader_was_corrected_is_written_again(tmp_path):
    file = tmp_path / 'a.csv'
    file.write_text('image,caption,caption2\na.jpg,one,two\n')
    data = ImageCaptionDataset(str(file), lazy_init=True)
    index = data.open_index()
    footer = {k: v for k, v in index.metadata.items() if k not in ('reader_version', 'notes')}
    encoded = json.dumps(dict(footer, samples=1)).encode()
    index.path.write_bytes(index.path.read_bytes() + encoded + len(encoded).to_bytes(8, 'little'))
    assert len(CaptionIndex(index.path)) == 1
    assert len(data.open_index()) == 2


def test_flickrs_tokens_after_a_spreadsheet(tmp_path):
    lines = '"A boat, ""Ann"" ."\t', '" Ann " is a " boat "', 'a ship\ta remark'
    (tmp_path / 'a.token').write_text(''.join(f'7.jpg#0\t{line}\n' for line in lines))
    index = ImageCaptionDataset(str(tmp_path / 'a.token'), lazy_init=True).open_index()
    assert [index[0].text, index[1].text] == ['A boat, "Ann" .', '" Ann " is a " boat "']
    [problem] = index.metadata['problems']
    assert 'line 3' in problem


def test_vqas_captions_find_their_photos_in_another_splits_folder(tmp_path):
    question = dict(image_id=1, question_id=1, question='Who?')
    answer = dict(question_id=1, multiple_choice_answer='Ann')
    (tmp_path / 'val_questions.json').write_text(json.dumps(dict(questions=[question])))
    (tmp_path / 'val_annotations.json').write_text(json.dumps(dict(annotations=[answer])))
    (photo := tmp_path / 'train2014/COCO_train2014_000000000001.jpg').parent.mkdir()
    photo.touch()
    sample = ImageCaptionDataset(str(tmp_path / 'val_questions.json')).get_data_info(0)
    assert (sample['img_path'], sample['text']) == (str(photo), 'Who? Ann')
