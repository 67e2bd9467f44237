import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from mmpretrain.structures import DataSample
from PIL import Image

import vlc_mm
from tests.shelf import write_checkpoint
from vlc_mm import InputError, Predictor
from vlc_mm.datasets.transforms import LoadPhoto, StretchImage
from vlc_mm.inference import batching

pytestmark = pytest.mark.usefixtures('desk')
BOTH = pytest.mark.parametrize('checkpoint', ['pretrain.pth', 'retrieval.pth'])
TEXT = 'a red circle'


@pytest.fixture
def decoded(monkeypatch):
    names, read = [], batching.load_photo
    monkeypatch.setattr(batching, 'load_photo', lambda p: names.append(Path(p).name) or read(p))
    return names


def inputs(path):
    pixels = StretchImage(48)(LoadPhoto()({'img_path': str(path)}))['img']
    return {'inputs': torch.tensor(pixels).permute(2, 0, 1)[None]}


@torch.no_grad()
def one_by_one(checkpoint):
    model = vlc_mm.load_model(checkpoint, 'VLCMatching' if 'pretrain' in checkpoint else None)
    scores = {}
    for path in Path('photos').glob('*.jpg'):
        [sample] = model.test_step({**inputs(path), 'data_samples': [DataSample(text=TEXT)]})
        scores[path.name] = float(sample.pred_score)
    return [
        (name, pytest.approx(scores[name], abs=1e-4)) for name in sorted(scores, key=scores.get)
    ][::-1]


def ranking(checkpoint, folder='photos', top=99, **options):
    found = Predictor(checkpoint, batch_size=2).search(folder, TEXT, top, **options)
    assert [match.rank for match in found] == [*range(1, len(found) + 1)]
    return [(Path(match.image).name, match.score) for match in found]


@pytest.mark.parametrize('checkpoint', ['pretrain.pth', 'retrieval.pth', 'added.pth'])
def test_every_way_ranks_as_the_model_scores_pairs(checkpoint, scenes):
    write_checkpoint('added.pth', 'retrieval', scenes, **{'model.add_similarity': True})
    expected = one_by_one(checkpoint)
    assert ranking(checkpoint, index=False) == expected
    assert not Path('cache').exists()
    assert ranking(checkpoint) == ranking(checkpoint) == expected
    assert ranking(checkpoint, sorted(Path('photos').iterdir()), top=2) == expected[:2]
    Path('list.txt').write_text(''.join(f'photos/{n}.jpg\n' for n in (1, 2, 3, 4, 5, 1)))
    assert ranking(checkpoint, 'list.txt') == expected


@pytest.mark.parametrize(('task', 'added'), [('pretrain', False), ('retrieval', True)])
def test_with_late_fusion_the_index_keeps_the_stems(scenes, decoded, stems, task, added):
    options = {
        'model.backbone.fusion_depth': 1,
        **({'model.add_similarity': True} if added else {}),
    }
    checkpoint = write_checkpoint(f'late_{task}.pth', task, scenes, **options)
    first = ranking(checkpoint)
    assert (stems, len(decoded)) == (dict(image_stem=5, text_stem=1), 5)
    assert ranking(checkpoint) == first
    assert (stems['image_stem'], len(decoded)) == (5, 5)
    assert ranking(checkpoint, index=False) == one_by_one(checkpoint)
    # The index rounds them to half precision.
    assert dict(first) == pytest.approx(dict(ranking(checkpoint, index=False)), abs=5e-3)


@torch.no_grad()
def test_a_shortlist_decodes_the_nearest_photos_alone(decoded):
    ranking('retrieval.pth')
    decoded.clear()
    found = ranking('retrieval.pth', top=1, shortlist=2)
    model = vlc_mm.load_model('retrieval.pth')
    tokens, cosines = model.tokenize(TEXT), {}
    for path in Path('photos').iterdir():
        seen = model.embed_images(model.data_preprocessor(inputs(path))['images'])
        cosines[path.name] = float(seen @ model.embed_texts(tokens.ids, tokens.mask).T)
    assert sorted(decoded) == sorted(sorted(cosines, key=cosines.get)[-2:])
    assert found == [pair for pair in one_by_one('retrieval.pth') if pair[0] in decoded][:1]


def rows(file):
    with closing(sqlite3.connect(file)) as database:
        tables = ('photos', 'arrays')
        return [database.execute(f'SELECT count(*) FROM {t}').fetchone()[0] for t in tables]


def test_the_index_follows_the_folder(decoded):
    ranking('pretrain.pth', index='index')
    decoded.clear()
    os.remove('photos/2.jpg')
    Image.open('photos/4.jpg').rotate(90).save('photos/1.jpg')
    shutil.copy('photos/5.jpg', 'photos/caf\udce9.jpg')
    Image.new('RGB', (9, 9), 'red').save('photos/5.jpg')
    assert ranking('pretrain.pth', index='index') == one_by_one('pretrain.pth')
    assert decoded == ['1.jpg', '5.jpg', 'caf\udce9.jpg']
    assert rows('index') == [5, 5]
    os.remove('photos/3.jpg')
    expected = one_by_one('pretrain.pth')
    os.rename('photos', 'moved')
    assert ranking('pretrain.pth', 'moved', index='index') == expected
    assert (len(decoded), rows('index')) == (3, [4, 4])


def test_one_file_serves_other_weights_and_folders_and_loses_nothing(scenes, decoded):
    write_checkpoint('other.pth', 'retrieval', scenes, **{'model.add_similarity': True})
    for checkpoint in ('retrieval.pth', 'other.pth'):
        assert ranking(checkpoint, index='index') == one_by_one(checkpoint)
    os.mkdir('more')
    shutil.copy('photos/1.jpg', 'more/a.jpg')
    assert [name for name, _ in ranking('other.pth', 'more', index='index')] == ['a.jpg']
    assert rows('index') == [11, 11]


def test_namesakes_of_one_size_and_date_in_two_folders_are_told_apart(decoded):
    for colour in ('red', 'blue'):
        os.mkdir(colour)
        Image.new('RGB', (9, 9), colour).save(f'{colour}/0.bmp')
        os.utime(f'{colour}/0.bmp', (0, 0))
    found = [ranking('pretrain.pth', colour, index='index') for colour in ('red', 'blue', 'red')]
    assert len(decoded) == 2
    assert found[0] == found[2] != found[1] == ranking('pretrain.pth', 'blue', index=False)


def test_an_interrupted_run_keeps_its_batches(decoded, monkeypatch):
    def read_until_the_fifth(photo, read=batching.load_photo):
        if photo.endswith('5.jpg'):
            raise KeyboardInterrupt
        return read(photo)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batching, 'load_photo', read_until_the_fifth)
        ranking('pretrain.pth')
    decoded.clear()
    assert ranking('pretrain.pth') == one_by_one('pretrain.pth')
    assert decoded == ['5.jpg']


@BOTH
def test_an_unreadable_photo_is_named_by_every_search(checkpoint):
    expected = one_by_one(checkpoint)
    Path('photos/bad.png').write_text('')
    for _ in range(2):
        with pytest.warns(UserWarning, match=r'bad\.png cannot be decoded'):
            assert ranking(checkpoint) == expected


def test_an_index_of_format_1_opens(decoded):
    """Written as the format stands, and never by the code under test."""
    with closing(sqlite3.connect('index')) as database:
        database.executescript(
            'CREATE TABLE photos (id INTEGER PRIMARY KEY, encoding TEXT, source BLOB, name BLOB, '
            'size INTEGER, modified_ns INTEGER, UNIQUE (encoding, source, name)); '
            'CREATE TABLE arrays (id INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, '
            'dtype TEXT, shape TEXT, content BLOB); '
            'PRAGMA application_id = 1447838579; PRAGMA user_version = 1'
        )
        for row, path in enumerate(Path('photos').iterdir()):
            facts = (
                os.fsencode(path.parent.absolute()),
                path.name.encode(),
                path.stat().st_size,
                path.stat().st_mtime_ns,
            )
            pixels = np.ascontiguousarray(inputs(path)['inputs'][0]).tobytes()
            database.execute(
                'INSERT INTO photos VALUES (?,?,?,?,?,?)', (row, '6f3348e75dae28b8', *facts)
            )
            database.execute("INSERT INTO arrays VALUES (?,'|u1','[3, 48, 48]',?)", (row, pixels))
        database.commit()
    assert ranking('pretrain.pth', index='index') == one_by_one('pretrain.pth')
    assert decoded == []


@pytest.mark.parametrize(
    ('statement', 'message'),
    [
        ('PRAGMA user_version = 2', 'format version 2'),
        ('PRAGMA application_id = 0', 'not a search index'),
        ("UPDATE arrays SET content = x'00'", r'the entry of 1\.jpg is damaged'),
        (b'x', 'not a search index'),
        (b'my notes' * 99, 'not a database'),
    ],
)
def test_a_file_that_cannot_serve_is_left_as_it_is(statement, message):
    ranking('pretrain.pth', index='index')
    if isinstance(statement, bytes):
        Path('index').write_bytes(statement)
    else:
        with closing(sqlite3.connect('index')) as database:
            database.executescript(statement)
    before = Path('index').read_bytes()
    with pytest.raises(InputError, match=message):
        ranking('pretrain.pth', index='index')
    assert Path('index').read_bytes() == before
