"""`vlc-mm check-data` says what it read, what it did not, and everything that is wrong."""

import json
import re
import threading
from pathlib import Path

import pytest
from PIL import Image, ImageFile

from tests.datasets.corpora import write, write_tar
from tests.support import ROOT, VOCABULARY, write_lines
from vlc_mm import InputError
from vlc_mm.datasets import ImageCaptionDataset

BOX = [10, 20, 30, 40]
CAT = dict(image='a.jpg', text='a cat')


def save_photo(path, size=(160, 120), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new('L', size, 90).save(path, **options)


@pytest.fixture
def check(tmp_path, monkeypatch, command):
    """Runs in a folder that has `a.jpg`, and returns the JSON with all its `notes` as one text."""
    (tmp_path / 'work/here').mkdir(parents=True)
    monkeypatch.chdir(tmp_path / 'work/here')
    save_photo('a.jpg')

    def run(arguments, status=0):
        report = json.loads(''.join(command(f'check-data {arguments} --json', status)[0]))
        return dict(report, notes=' '.join(n for d in report['datasets'] for n in d['notes']))

    return run


def places(report):
    return [int(re.search(r', \w+ (\d+)', problem)[1]) for problem in report['problems']]


GOOD_AND_FAULTY = {
    'captions': (CAT, dict(text=' '), dict(image=None)),
    'grounding': (dict(CAT, bbox=BOX), dict(bbox=[900, 900, 5, 5]), dict(text='')),
    'questions': (dict(image='a.jpg', question='Who?', answer='a'), dict(answer=None),
                  dict(choices='ab')),
    'nlvr2': (dict(images=['a.jpg'] * 2, sentence='So.', label=1), dict(label='maybe'),
              dict(sentence='')),
    'winoground': (dict(image_0='a', image_1='a', caption_0='x', caption_1='y'),
                   dict(caption_1=''), dict(image_0=7)),
}  # fmt: skip


@pytest.mark.parametrize('task', GOOD_AND_FAULTY)
def test_every_faulty_row_is_listed_in_order(check, task):
    save_photo('a.png')
    good, *changes = GOOD_AND_FAULTY[task]
    first, second = (json.dumps(good | change) for change in changes)
    good = json.dumps(good)
    write(Path('a.jsonl'), '\n'.join(['{"cut', good, first, good, '7', second, good]))
    report = check('a.jsonl', 1)
    assert (report['task'], places(report)) == (task, [1, 3, 5, 6])


@pytest.mark.parametrize('task', GOOD_AND_FAULTY)
def test_odd_texts_are_named(check, task):
    save_photo('a.png')
    good = GOOD_AND_FAULTY[task][0]
    [key] = good.keys() & {'text', 'question', 'sentence', 'caption_0'}
    texts = ['a café \U0001f600', 'sun \ud83c', '\u2060\u200d', '猫']
    write_lines(Path('a.jsonl'), [good | {key: text} for text in texts])
    report = check('a.jsonl', 1)
    assert places(report) == [2, 3]
    assert 'half an emoji' in report['problems'][0] and 'no visible' in report['problems'][1]
    assert "line 4: an English model may know no word of '猫'" in report['notes']


def test_a_config_is_checked_with_its_models_tokenizer(check):
    write(Path('vocab.txt'), '\n'.join([*VOCABULARY, '!', '猫']))
    texts = ['the zebra', 'zebra!', '猫', '犬']
    write_lines(Path('a.jsonl'), [dict(CAT, text=text, bbox=BOX) for text in texts])
    base = ROOT / 'configs/vlc/vlc_small_grounding.py'
    settings = "model = dict(tokenizer='vocab.txt')\nval_dataloader = test_dataloader = None"
    write(Path('mine.py'), f'_base_ = {str(base)!r}\n{settings}')
    report = check('mine.py --cfg-options data_root=. train_dataloader.dataset.ann_file=a.jsonl', 1)
    assert places(report) == [2, 4] and 'knows no word' in report['problems'][0]


def test_rows_that_stop_training_are_all_listed_and_still_stop_it(check):
    rows = ['a.jpg,one, two', 'a.jpg,"Go" on', *['a.jpg,fine'] * 50, 'b.jpg,fine']
    write(Path('a.csv'), '\n'.join(['image,caption', *rows]))
    for _ in range(2):  # The second time, an index is there.
        *faulty, absent = check('a.csv', 1)['problems']
        assert places(dict(problems=faulty)) == [2, 3] and 'b.jpg does not exist' in absent
    with pytest.raises(InputError, match='line 2 has 3 fields'):
        ImageCaptionDataset('a.csv')


def test_there_is_no_limit_to_the_rows_listed(check):
    write(Path('a.csv'), 'image,caption\na.jpg,fine\n' + 'a.jpg,\n' * 1100)
    ImageCaptionDataset('a.csv', max_bad_records=1.0)
    assert places(check('a.csv', 1)) == list(range(3, 1103))


def test_an_odd_text_in_a_shard_is_named_and_counted(check):
    photo = Path('a.jpg').read_bytes()
    write_tar(Path('0.tar'), dict(x=(photo, 'a cat', ''), y=(photo, '\u200b', '')))
    report = check('0.tar', 1)
    assert 'sample y' in report['problems'][0] and '1 text(s) have no visible' in report['notes']


def test_boxes_are_counted_in_the_stated_convention(check, command):
    rows = [dict(CAT, bbox=[0.5, 0.5, 0.9, 1]), dict(CAT, text='dogs', bbox=[[0.1, 0, 0.5, 1]])]
    rows[1]['bbox'].append([0.6, 0.2, 0.9, 0.8])
    write_lines(Path('a.jsonl'), [*rows, dict(CAT, text='a cow', bbox=[])])
    assert '--box-format xyxy --box-units fraction' in check('a.jsonl', 1)['problems'][0]
    report = check('a.jsonl --box-format xyxy --box-units fraction')
    assert (report['samples'], report['boxes']) == (3, 3)
    config = ROOT / 'configs/vlc/vlc_siglip_grounding.py'
    assert 'Set box_units there' in command(f'check-data {config} --box-units percent', 2)[1][-1]


def test_without_decoding_boxes_are_still_measured_or_said_not_to_be(check):
    save_photo('../photos/b.jpg')
    write_lines(Path('a.jsonl'), [dict(CAT, image='b.jpg', bbox=[900, 900, 5, 5])])
    assert 'lies outside' in check('a.jsonl --no-images', 1)['problems'][0]
    Path('../photos/b.jpg').unlink()
    assert '1 of 1 box(es) may lie outside' in check('a.jsonl --no-images')['notes']


def test_boxes_in_a_file_taken_for_captions_are_not_approved(check):
    write_lines(Path('a.jsonl'), [CAT] * 150 + [dict(CAT, bbox=[1, 1, -5, 0])])
    [problem] = check('a.jsonl', 1)['problems']
    assert 'line 151 has boxes, which were not checked' in problem
    report = check('a.jsonl --format caption_jsonl')
    assert report['boxes'] == 0 and 'were not checked' in report['notes']


def test_what_is_left_out_is_reported(check):
    write(Path('a.csv'), 'image,caption,caption_de\n' + 'a.jpg,a cat,Katze\n' * 3)
    assert 'caption_de are not used' in check('a.csv')['notes']
    dataset = dict(type='ImageCaptionDataset', ann_file='a.csv', texts_per_image=1)
    write(
        Path('mine.py'), f'model = dict(type="VLCTask")\ntrain_dataloader = dict(dataset={dataset})'
    )
    assert '2 text(s) beyond texts_per_image are left out' in check('mine.py')['notes']


def test_a_note_is_printed_once(check, command, caplog):
    Path('a.csv').write_text('image,caption,caption_de\na.jpg,a dog,ein Hund\n')
    printed, errors = command('check-data a.csv')
    assert sum('caption_de are not used' in line for line in [*printed, *errors]) == 1
    assert 'caption_de' not in caplog.text


def test_the_readmes_folder_is_checked_file_by_file(check):
    for name, photos in dict(train='12', val='2').items():
        rows = [dict(CAT, image=f'photos/{n}.jpg', bbox=BOX) for n in photos]
        for row in rows:
            save_photo(f'my_data/{row["image"]}')
        write_lines(Path(f'my_data/{name}.jsonl'), rows)
    write(Path('my_data/names.json'), ['cat'])
    report = check('my_data')
    assert [(d['source'], d['task'], d['boxes']) for d in report['datasets']] == [
        ('my_data/train.jsonl', 'grounding', 2),
        ('my_data/val.jsonl', 'grounding', 1),
    ]
    assert '1 of the 1 val photos are also in the training set' in report['notes']
    assert 'not checked: names.json' in report['notes']
    [problem] = check('my_data/photos', 1)['problems']
    assert 'holds no captions' in problem and 'remove' not in problem


def test_images_are_found_in_the_folder_of_their_split(check):
    write(Path('images/train/1.jpg'), 'not the one')
    save_photo('images/val/1.jpg')
    write(Path('annotations/captions_val.json'), [['1.jpg', 'a cat']])
    assert (
        'images/val; to train, set data_prefix' in check('annotations/captions_val.json')['notes']
    )
    write(Path('far.json'), [['2.jpg', 'a cat']])
    [problem] = check('far.json', 1)['problems']
    assert '--images' in problem and '--cfg-options' not in problem


def test_imagenet_is_checked_as_a_folder_and_by_its_config(check):
    for name in ('train/n01440764/1.JPEG', 'train/n01443537/2.JPEG', 'val/3.JPEG', 'val/4.JPEG'):
        save_photo(f'net/{name}', format='JPEG')
    write(Path('net/meta/val.txt'), '3.JPEG 999\n4.JPEG 1000\n')
    write(Path('net/train/n01443537/5.JPEG'), '<html>')
    report = check('net', 1)
    assert (report['task'], report['samples']) == ('classification', 5)
    assert len(report['problems']) == 1 and '5.JPEG cannot be decoded' in report['problems'][0]
    config = ROOT / 'configs/vlc/vlc_base_imagenet.py'
    classes, label = check(f'{config} --cfg-options data_root=net', 1)['problems']
    assert 'number of subfolders (2)' in classes and '4.JPEG has the class 1000' in label


def test_kilogram_is_checked_as_a_file_and_as_a_folder(check):
    names = list('0123456789')
    for name in names:
        save_photo(f'dev/images/black/{name}.png')
    targets = [name for name in '010' for _ in range(10)]
    games = dict(targets=targets, images=names * 3, texts=['cat'] * 20 + [''] * 10)
    write(Path('dev/texts/controlled/whole+black.json'), games)
    for target in ('dev', 'dev/texts/controlled/whole+black.json'):
        report = check(target, 1)
        assert (report['task'], report['images'], places(report)) == ('kilogram', 10, [10, 20])


def test_large_photos_are_decoded_small_or_one_at_a_time(check, monkeypatch):
    save_photo('1.jpg', (4096, 4000))
    save_photo('2.jpg', (4096, 4000), progressive=True)
    save_photo('3.png', (4096, 4000), compress_level=1)
    write(Path('4.jpg'), Path('1.jpg').read_bytes()[:-2000])
    names = ['1.jpg', '2.jpg', '3.png', '4.jpg']
    write(Path('a.json'), [[name, 'grey'] for name in names])
    decoded = {}

    def load(image, original=ImageFile.ImageFile.load):
        if image.tile:
            is_alone = threading.current_thread() is threading.main_thread()
            decoded[Path(image.fp.name).name] = 'alone' if is_alone else image.size
        return original(image)

    monkeypatch.setattr(ImageFile.ImageFile, 'load', load)
    [problem] = check('a.json', 1)['problems']
    assert '4.jpg cannot be decoded' in problem
    assert [decoded[name] for name in names] == [(512, 500), 'alone', 'alone', (512, 500)]
