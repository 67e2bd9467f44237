"""Shared by the tests of grounding files: two blank photos, a box, and ways to read a file."""

from pathlib import Path

import pytest
from PIL import Image

from tests.datasets.box_files import GroundingDataset

BOX, CORNERS = [10, 20, 30, 15], [10, 20, 40, 35]
SIZE = dict(width=80, height=60)


def read(path, **settings):
    """The boxes of each (photo, text)."""
    data = GroundingDataset(str(path), **settings)
    return {(Path(s['img_path']).name, s['text']): s['gt_bboxes'].tolist() for s in data}


def check(path, **settings):
    data = GroundingDataset(str(path), split='all', lazy_init=True, **settings)
    records, problems, _ = data.check_expressions()
    return records, problems, ' '.join(data.notes)


@pytest.fixture(autouse=True)
def blank_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('a.jpg', 'b.jpg'):
        Image.new('RGB', (80, 60)).save(name)
