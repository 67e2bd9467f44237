"""The fine-tuning tutorial as it is written, with a tiny SigLIP and drawn scenes."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.manual import block, blocks
from tests.support import python, read_expressions, small_siglip, write_lines

PAGE = 'docs/tutorials/fine-tune.md'
WITHOUT_NETWORK = """
import socket, sys
def refuse(*args, **kwargs):
    raise SystemExit(f'It used the network: {args}')
socket.socket.connect = socket.getaddrinfo = refuse
from vlc_mm.cli import main
sys.exit(main(sys.argv[1:]))
"""


def write_photos(folder, count=20):
    """A red square on grey, somewhere else in each photo, and two phrases for it."""
    (folder / 'photos').mkdir(parents=True)
    rows = []
    for number in range(count):
        x, y = 7 * number % 40, 11 * number % 24
        photo = Image.new('RGB', (64, 48), 'grey')
        photo.paste('red', (x, y, x + 24, y + 24))
        photo.save(folder / f'photos/{number}.jpg')
        fields = dict(image=f'photos/{number}.jpg', bbox=[x, y, 24, 24])
        rows += [dict(fields, text=text) for text in ('the red square', 'a red shape')]
    assert rows[0].keys() == json.loads(block(PAGE, 'json', 'bbox')).keys()
    assert len(read_expressions(write_lines(folder / 'labels.jsonl', rows))) == 2 * count


@pytest.mark.slow
def test_from_one_file_to_a_model_that_predicts_elsewhere(tmp_path, monkeypatch, command):
    laptop, elsewhere = tmp_path / 'laptop', tmp_path / 'elsewhere'
    write_photos(laptop / 'my_data')
    monkeypatch.chdir(laptop)
    small_siglip(Path('google/siglip-base-patch16-224'))  # A folder wins over the hub's name.
    shutil.copy('my_data/photos/3.jpg', 'photo.jpg')
    config = block(PAGE, 'python', '_base_')
    assert len(config.splitlines()) == 5
    Path('mine.py').write_text(f'{config}image_size = 32\n')

    script = ''.join(blocks(PAGE, 'bash')).replace('\\\n', '')
    lines = script.replace('val_ratio=0.2', 'val_ratio=0.2 image_size=32').splitlines()
    checked, _, trained, tested, untrained, _, converted, predicted = (
        command(line.removeprefix('vlc-mm ')) for line in lines
    )
    assert 'problems: 0' in checked[0] and 'Worst errors' in Path('report.html').read_text()
    assert all(min(Image.open(file).size) > 200 for file in ('sheet.png', 'run/curves.png'))
    assert sum('Iter(val)' in line and 'box_accuracy' in line for line in trained[0]) >= 8
    [best] = Path('run').glob('best_box_accuracy_iter_*.pth')
    assert best.name in ''.join(tested[1]) and best.name in ''.join(converted[1])
    score, baseline = (
        float(printed[-1].split('box_accuracy: ')[1].split()[0])
        for printed, _ in (tested, untrained)
    )
    assert all('Test data: 8 samples' in ''.join(printed) for printed, _ in (tested, untrained))
    assert score > max(0.5, baseline) and 'box_accuracy' in Path('my_model/README.md').read_text()

    shutil.copytree('my_model', elsewhere / 'my_model')
    shutil.copy('photo.jpg', elsewhere)
    monkeypatch.chdir(elsewhere)
    shutil.rmtree(laptop)
    arguments = ('ground', 'my_model', 'photo.jpg', 'the cup', '--out', 'cup.png')
    printed = python('-c', WITHOUT_NETWORK, *arguments, cwd=elsewhere, HF_HOME=str(tmp_path / 'hf'))
    assert printed.stdout.splitlines() == predicted[0]
