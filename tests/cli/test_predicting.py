import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from tests.shelf import SIZES
from tests.support import python, write_lines

pytestmark = pytest.mark.usefixtures('desk')
GROUND = 'ground grounding.pth'


def parsed(command, line):
    return [json.loads(each) for each in command(f'{line} --json')[0]]


@pytest.mark.slow
def test_a_fresh_process_prints_json_alone_with_no_network(desk):
    code = (
        'import socket, sys\nfrom vlc_mm.cli import main\nsocket.socket.connect = None\n'
        'sys.exit(main(["ground", "grounding.pth", "photos/1.jpg", "the circle", "--json"]))'
    )
    done = python('-c', code, HF_HOME=str(desk / 'empty'))
    assert set(json.loads(done.stdout)) == {'image', 'text', 'box', 'score'}
    assert done.stderr.startswith('note: ') and done.stderr.count('\n') == 1


def test_help_imports_nothing_heavy():
    code = (
        'import sys\nfrom vlc_mm.cli import main\ntry: main(["--help"])\n'
        'except SystemExit: print(*{name.split(".")[0] for name in sys.modules})'
    )
    printed = python('-c', code).stdout.split()
    assert {'ground', 'search', 'export'} <= set(printed)
    assert not {'torch', 'numpy', 'mmengine', 'PIL', 'matplotlib', 'tqdm'} & set(printed)


def test_the_readable_line_says_what_the_json_does(command):
    [found] = parsed(command, f'{GROUND} photos/1.jpg "the circle"')
    [line], _ = command(f'{GROUND} photos/1.jpg "the circle"')
    box = str([round(edge) for edge in found['box']])
    assert line == f"photos/1.jpg  'the circle'  box {box}  score {found['score']:.3f}"


def test_an_unreadable_image_is_named_and_the_rest_are_processed(command):
    whole = parsed(command, f'{GROUND} photos "the circle"')
    Path('photos/2b.jpg').write_text('<html>')
    Path('photos/9.JPG').write_bytes(Path('photos/1.jpg').read_bytes()[:900])
    Path('photos/notes.md').write_text('No image, and no fault.')
    Path('photos/.hidden.jpg').write_text('')
    printed, said = command(f'{GROUND} photos "the circle" --json --batch-size 5')
    assert [*map(json.loads, printed)] == whole
    faults = [line for line in said if 'warning' in line]
    assert [('photos/2b.jpg' in f, 'photos/9.JPG' in f, '2 of 7' in f) for f in faults] == [
        (True, False, False), (False, True, False), (False, False, True),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('m.jsonl', '{"image": "2.jpg", "text": "a square", "id": "x"}\n{"Image": "1.jpg", "question": "red"}'),  # noqa: E501
        ('m.json', '[{"image": "2.jpg", "text": "a square", "id": "x"}, {"file": "1.jpg", "text": "red"}]'),  # noqa: E501
        ('m.CSV', '\ufeffID;Image;Phrase\r\nx;2.jpg;a square\r\n\r\ny;C:\\mine\\1.jpg;red\r\n'),
    ],
)  # fmt: skip
def test_manifests(command, name, content):
    Path('photos', name).write_text(content)
    Path(name).write_text(content)
    alone = parsed(command, f'{GROUND} photos/2.jpg "a square"')
    alone += parsed(command, f'{GROUND} photos/1.jpg red')
    for given in (f'photos/{name}', f'{name} --image-root photos'):
        found = parsed(command, f'{GROUND} {given}')
        assert [row['box'] for row in found] == [row['box'] for row in alone]
        assert (found[0]['id'], found[1]['image']) == ('x', 'photos/1.jpg')
    assert [row['text'] for row in parsed(command, f'{GROUND} photos/{name} blue')] == ['blue'] * 2


def test_a_list_of_paths_and_pairs(command):
    Path('list.txt').write_text('photos/4.jpg\n\n"photos/1.jpg"\n')
    captions = parsed(command, 'caption captioner.pth list.txt')
    assert captions == parsed(command, 'caption captioner.pth photos/4.jpg photos/1.jpg')

    os.mkdir('other')
    for number in range(1, 6):
        shutil.copy(f'photos/{number}.jpg', f'other/{6 - number}.jpg')
    Path('pairs.csv').write_text('left,right,sentence\nphotos/2.jpg,other/2.jpg,a red shape\n')
    [listed] = parsed(command, 'compare nlvr.pth pairs.csv')
    by_name = parsed(command, 'compare nlvr.pth photos other "a red shape"')[1]
    assert by_name == {**listed, 'score': pytest.approx(listed['score'], abs=1e-5)}
    [swapped] = parsed(command, 'compare nlvr.pth other/2.jpg photos/2.jpg "a red shape"')
    assert abs(swapped['score'] - listed['score']) > 1e-4


def test_flags_may_stand_anywhere(command):
    expected = command(f'{GROUND} photos/1.jpg photos/2.jpg red --json')[0]
    assert (
        command('ground --json grounding.pth photos/1.jpg --device cpu photos/2.jpg red')[0]
        == expected
    )
    command('draw reconstruction pretrain.pth photos/1.jpg --mask-ratio 0.5 "a red circle"')


def test_a_link_back_up_and_a_closed_folder(command, monkeypatch):
    os.makedirs('photos/inner/closed')
    os.symlink('..', 'photos/inner/up')
    shutil.copy('photos/1.jpg', f'photos/inner/{"猫" * 81}.jpg')

    def scandir(path, real=os.scandir):  # The tests may run as root, whom no mode stops.
        if str(path).endswith('closed'):
            raise PermissionError(13, 'Permission denied', path)
        return real(path)

    monkeypatch.setattr(os, 'scandir', scandir)
    printed, said = command(f'{GROUND} photos red --out drawn')
    assert len(printed) == len(os.listdir('drawn')) == 6
    assert 'photos/inner/closed cannot be read' in said[0]


def test_an_overlong_phrase_is_cut_aloud(command):
    read = ' '.join(['the red'] * 19)
    [printed], [warning, _] = command(f'{GROUND} photos/1.jpg "{read} blue square" --json')
    [same] = parsed(command, f'{GROUND} photos/1.jpg "{read}"')
    assert json.loads(printed) == {**same, 'text': f'{read} blue square', 'cut_to': read}
    assert "longer than the model's 40 tokens" in warning
    assert "'zebra'" in command(f'{GROUND} photos/1.jpg "the zebra"')[1][0]


@pytest.mark.slow
def test_pictures_and_masks(command):
    shutil.copytree('photos', 'photos/again', ignore=shutil.ignore_patterns('[2-5]*'))
    found = parsed(command, f'{GROUND} photos "$x^{{ 猫" --masks --out drawn')
    assert sorted(map(str, Path('drawn').iterdir())) == [row['picture'] for row in found]
    assert len(found) == 6
    upright = [size if number == 2 else size[::-1] for number, size in enumerate(SIZES)]
    assert [coco_mask.decode(row['mask']).shape for row in found[:5]] == upright
    for line in (
        'ask vqa.pth photos/1.jpg red',
        'caption captioner.pth photos/5.jpg',
        'compare nlvr.pth photos/1.jpg photos/2.jpg red',
        'search pretrain.pth photos red',
    ):
        command(f'{line} --out new/one.jpg')
        assert Image.open('new/one.jpg').format == 'JPEG'
        os.remove('new/one.jpg')


def test_a_work_folder_stands_for_its_latest_whole_checkpoint(command):
    os.mkdir('run')
    shutil.copy('vqa.pth', 'run/iter_9.pth')
    shutil.copy('grounding.pth', 'run/iter_10.pth')
    Path('run/iter_11.pth').write_bytes(Path('grounding.pth').read_bytes()[:5000])
    printed, [warning, choice, _] = command('ground run photos/1.jpg red')
    assert printed == command(f'{GROUND} photos/1.jpg red')[0]
    assert 'iter_11.pth is cut short' in warning and 'iter_10.pth' in choice


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        (f'{GROUND} photos/1.jpg " "', 'The phrase is empty'),
        (f'{GROUND} photos/1.jpg "\u200b"', 'The text is empty'),
        (f'{GROUND} photos/1.jpg "\udcff"', 'not Unicode'),
        (f'{GROUND} photos/1.jpg', 'No phrase is given'),
        (f'{GROUND} photos/1.jpg photos/2.jpg', 'No phrase is given'),
        (f'{GROUND} photos/1.jpg the red circle', 'in quotes'),
        (f'{GROUND} absent.jpg red', 'absent.jpg does not exist'),
        (f'{GROUND} vqa.pth red', 'vqa.pth cannot be decoded'),
        (f'{GROUND} empty red', 'holds no images'),
        (f'{GROUND} blank.jsonl', 'blank.jsonl, line 2: the text is empty'),
        (f'{GROUND} lost.jsonl', 'lost.jsonl, line 1: The image gone.jpg does not exist'),
        (f'{GROUND} paths.txt', 'paths.txt, line 1 has no "text"'),
        (f'{GROUND} photos red --out one.png', 'Give a folder'),
        (f'{GROUND} photos/1.jpg red --out photos/1.jpg', 'also an input'),
        (f'{GROUND} photos red --out photos', 'also an input'),
        (f'{GROUND} photos red --out photos/drawn', 'lies in the input photos'),
        ('search pretrain.pth photos red --out photos/1.jpg', 'lies in the input photos'),
        ('search pretrain.pth paths.txt red --out photos/1.jpg', 'also an input'),
        (f'{GROUND} photos/1.jpg red --out out.json', 'neither a folder nor'),
        (f'{GROUND} photos/1.jpg red --out vqa.pth/a.png', 'cannot be written'),
        (f'{GROUND} photos/1.jpg red --batch-size 0', '1 or more'),
        (f'{GROUND} photos/1.jpg red --device cuda:7', 'cannot be used'),
        (f'{GROUND} photos/1.jpg red --masks', '--json'),
        (f'{GROUND} photos/1.jpg red --cfg-options image_size=50', 'multiple of 8'),
        (f'{GROUND} photos/1.jpg red --cfg-options zoom=2', 'model.KEY'),
        (f'{GROUND} photos/1.jpg red --cfg-options model.zom=2', 'zom'),
        ('ground pretrain.pth photos/1.jpg red', 'holds VLCPretraining weights'),
        ('ground absent.pth photos/1.jpg red', 'absent.pth does not exist'),
        ('ground photos/1.jpg grounding.pth red', 'photos/1.jpg'),
        ('ground diverged.pth photos/1.jpg red', 'converged'),
        ('ask grounding.pth photos/1.jpg red', 'this one serves `ground`'),
        ('caption vqa.pth photos/1.jpg', 'cannot write a caption'),
        ('compare captioner.pth photos/1.jpg photos/2.jpg red', 'cannot compare'),
        ('compare nlvr.pth photos/1.jpg red', 'two images'),
        ('compare nlvr.pth photos . red', 'is in only one of'),
        ('search nlvr.pth photos red', 'cannot search'),
        ('search pretrain.pth photos red --top 0', '1 or more'),
        ('draw words captioner.pth photos/1.jpg red', 'do not relate words'),
        ('draw words pretrain.pth photos/1.jpg "a red circle" --word re', 'not in the caption'),
        ('draw words pretrain.pth photos/1.jpg ""', 'empty'),
        ('draw push pretrain.pth photos/1.jpg red', 'cannot ground'),
        ('draw reconstruction grounding.pth photos/1.jpg', 'no MIM decoder'),
        ('draw reconstruction pretrain.pth photos/1.jpg --mask-ratio 1', 'fraction'),
        ('draw clusters pretrain.pth photos/1.jpg --clusters 1', '2 to 20'),
        ('draw clusters captioner.pth photos/1.jpg', 'is a captioner'),
        ('draw clusters pretrain.pth photos', 'cannot be decoded'),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, line, message):
    os.mkdir('empty')
    write_lines(Path('blank.jsonl'), [dict(image='photos/1.jpg', text=t) for t in ('red', ' ')])
    write_lines(Path('lost.jsonl'), [dict(image='gone.jpg', text='red')])
    Path('paths.txt').write_text('photos/1.jpg')
    if 'diverged' in line:
        checkpoint = torch.load('grounding.pth')
        checkpoint['state_dict']['backbone.transformer.norm.bias'].fill_(torch.nan)
        torch.save(checkpoint, 'diverged.pth')
    printed, [said] = command(line, status=2)
    assert message in said
    assert printed == []


def test_a_folder_with_no_readable_image_fails(command):
    for file in Path('photos').iterdir():
        file.write_text('')
    assert 'No image can be read' in command(f'{GROUND} photos red', status=2)[1][-1]
