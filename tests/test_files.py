"""An output is refused if it is an input under any name, or if it cannot be written."""

import os
from pathlib import Path

import pytest

from vlc_mm.errors import InputError
from vlc_mm.files import check_output


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('HOME', str(tmp_path))
    Path('data').mkdir()
    Path('data/a.json').write_text('[]')
    Path('link.json').symlink_to('data/a.json')
    Path('linked').symlink_to('data')
    os.link('data/a.json', 'hard.json')
    return tmp_path / 'data/a.json'


@pytest.mark.parametrize(
    'name',
    [
        'data/a.json',
        '~/data/a.json',
        'new/../data/a.json',
        'link.json',
        'linked/a.json',
        'hard.json',
    ],
)
def test_an_input_is_recognised_under_any_name(source, name):
    for target, other in (name, source), (source, name):
        with pytest.raises(InputError, match='is also an input'):
            check_output(target, [None, 'https://example.com/a.json', 'missing.json', other])


def test_an_output_that_cannot_be_written_is_refused(source):
    os.mkfifo('pipe.json')
    Path('dangling').symlink_to('nowhere')
    for target in 'data', 'pipe.json', 'data/a.json/b.json', 'dangling/b.json', 'x' * 250 + '.json':
        with pytest.raises(InputError, match='cannot be written'):
            check_output(target)
    with pytest.raises(InputError, match='not a folder'):
        check_output(source, is_folder=True)


def test_a_good_output_passes_and_nothing_is_made(source, tmp_path):
    Path('earlier.json').write_text('[]')
    before = sorted(tmp_path.rglob('*'))
    for target in 'earlier.json', 'data/b.json', 'new/deep/b.json':
        check_output(target, [source, source.parent])
    for target in 'data', 'new/deep':
        check_output(target, [source], is_folder=True)
    assert sorted(tmp_path.rglob('*')) == before
