"""The labeling tutorial as it is written, with a tiny SigLIP and drawn photos."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

from tests.manual import blocks
from tests.support import small_siglip, write_lines
from vlc_mm import Predictor
from vlc_mm.training.data_check import check_data

PAGE = 'docs/tutorials/label.md'
COLOURS = {'dog': 'blue', 'red car': 'red'}
SMALL = 'image_size=32 train_dataloader.num_workers=0 val_dataloader.num_workers=0'


def write_photos(count=24):
    """Up to two squares on grey in each photo. Returns the true labels."""
    os.mkdir('photos')
    rows = []
    for number in range(count):
        photo, path = Image.new('RGB', (64, 48), 'grey'), f'photos/{number:03}.jpg'
        for index, (text, colour) in enumerate(COLOURS.items()):
            x, y = 32 * ((number // 4 + index) % 2), 24 * (number // 8 % 2)
            boxes = [[x, y, x + 32, y + 24]] * (number >> index & 1)
            for box in boxes:
                photo.paste(colour, box)
            rows.append(dict(image=path, text=text, boxes=boxes))
        photo.save(path, quality=95)
    return rows


@pytest.mark.slow
def test_label_a_folder_train_on_the_result_and_test(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    small_siglip(Path('google/siglip-base-patch16-224'))  # A folder wins over the hub's name.
    truth = write_photos()
    write_lines(Path('truth.jsonl'), truth)
    script = ''.join(blocks(PAGE, 'bash')).replace('\\\n', '')
    # The tiny tokenizer knows few words.
    script = script.replace('--text person --text table', '--text dog --text "red car"')
    info, preview, label, train, test = (
        line.removeprefix('vlc-mm ') for line in script.splitlines()
    )
    shrunk = f'{SMALL} train_cfg.max_epochs=16 train_cfg.val_interval=0.5'
    teach = train.replace('labels.json', 'truth.jsonl').replace('dir run', 'dir my_model')
    command(f'{teach} {shrunk}')

    assert 'trained to detect absent objects' in map(str.strip, command(info)[0])
    command(preview)
    assert len(os.listdir('preview')) == 6
    command(label)
    command(f'{train} {shrunk}')
    printed, _ = command(test)

    assert float(printed[-1].split(' f1: ')[1].split()[0]) > 0.8
    results = Predictor('run').ground(*zip(*((r['image'], r['text']) for r in truth), strict=True))
    counts = [len(r.boxes) == len(row['boxes']) for r, row in zip(results, truth, strict=True)]
    assert sum(counts) > 0.9 * len(truth)

    as_json_lines, _ = command(label.replace('--coco labels.json', '--json'))
    Path('labels.jsonl').write_text('\n'.join(as_json_lines))
    [report] = check_data('labels.jsonl')
    assert report.boxes == len(json.loads(Path('labels.json').read_text())['annotations'])
