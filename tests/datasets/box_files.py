"""Writes the same labels in every grounding format, each as its own tools would.

A writer is given a folder, and rows with an `image`, a `text`, a `size` and any number of `boxes`.
"""

import csv
import json
import pickle
from functools import partial

import pyarrow as pa
import torch
from pyarrow import parquet

from tests.support import write_lines
from vlc_mm import datasets

# Serialising runs the garbage collector, which takes longer than the rest of a test.
GroundingDataset = partial(datasets.GroundingDataset, serialize_data=False)
WRITERS = {}


def writer(box_format='xywh', counts=range(99)):
    """Register a writer, with its default box format and the numbers of boxes that it can hold."""
    return lambda write: WRITERS.setdefault(write.__name__, (write, box_format, counts))


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_csv(path, rows):
    with path.open('w', newline='') as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return path


def _plain(rows):
    return [dict(image=row['image'], text=row['text'], bbox=row['boxes']) for row in rows]


def _image(row, **extras):
    return dict(file_name=row['image'], height=row['size'][0], width=row['size'][1], **extras)


def _photos(rows):
    """Each photo's first row, with its objects as (text, box)."""
    photos = {}
    for row in rows:
        objects = photos.setdefault(row['image'], (row, []))[1]
        objects += [(row['text'], box) for box in row['boxes']]
    return list(photos.values())


@writer()
def json_lines(folder, rows):
    return write_lines(folder / 'a.jsonl', _plain(rows))


@writer('xyxy')
def ground_output(folder, rows):
    results = [
        dict(image=r['image'], text=r['text'], box=[1, 1, 3, 3], score=0.1, boxes=r['boxes'],
             scores=[0.9] * len(r['boxes']), found=bool(r['boxes']))
        for r in rows
    ]  # fmt: skip
    return write_lines(folder / 'a.json', results)


@writer()
def json_list(folder, rows):
    return write_json(folder / 'a.json', _plain(rows))


@writer()
def csv_cells(folder, rows):
    return write_csv(folder / 'a.csv', _plain(rows))


@writer('xyxy', counts=[1])
def csv_columns(folder, rows):
    names = ('xmin', 'ymin', 'xmax', 'ymax')
    cells = [dict(zip(names, row['boxes'][0], strict=True)) for row in rows]
    table = [_image(row, text=row['text'], **box) for row, box in zip(rows, cells, strict=True)]
    return write_csv(folder / 'a.csv', table)


@writer()
def parquet_paths(folder, rows):
    parquet.write_table(pa.Table.from_pylist(_plain(rows)), folder / 'a.parquet')
    return folder / 'a.parquet'


@writer(counts=[1])
def hugging_face_refcoco(folder, rows):
    table = [
        dict(question_id='1', image=dict(bytes=(folder / r['image']).read_bytes(), path=None),
             question='Describe the area.', answer=[r['text']], segmentation=[1.0, 1, 5, 1, 5, 5],
             bbox=r['boxes'][0], iscrowd=0, file_name='COCO_train2014_000000000007_4.jpg')
        for r in rows
    ]  # fmt: skip
    (folder / 'data').mkdir(exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(table), folder / 'data/val-00000-of-00001.parquet')
    return folder


@writer()
def hugging_face_folder(folder, rows):
    lines = [
        dict(file_name=row['image'], objects=dict(
            bbox=[box for _, box in objects], categories=[text for text, _ in objects]))
        for row, objects in _photos(rows)
    ]  # fmt: skip
    write_lines(folder / 'metadata.jsonl', lines)
    return folder


@writer()
def coco_instances(folder, rows):
    ids = {text: 7 * n for n, text in enumerate(dict.fromkeys(row['text'] for row in rows))}
    photos = list(enumerate(_photos(rows)))
    objects = [(n, text, box) for n, (_, objects) in photos for text, box in objects]
    content = dict(
        images=[_image(row, id=n) for n, (row, _) in photos],
        annotations=[dict(image_id=n, category_id=ids[t], bbox=box) for n, t, box in objects],
        categories=[dict(id=n, name=text.replace(' ', '_')) for text, n in ids.items()],
    )
    return write_json(folder / 'a.json', content)


@writer('xyxy')
def odvg_detection(folder, rows):
    lines = [
        dict(filename=row['image'], height=row['size'][0], width=row['size'][1], detection=dict(
            instances=[dict(bbox=box, label=0, category=text) for text, box in objects]))
        for row, objects in _photos(rows)
    ]  # fmt: skip
    return write_lines(folder / 'a_od.json', lines)


@writer('xyxy', counts=range(1, 99))
def odvg_grounding(folder, rows):
    lines = [
        dict(filename=row['image'], grounding=dict(caption=row['text'], regions=[
            dict(bbox=row['boxes'], phrase=row['text'][:3], tokens_positive=[[0, 3]])]))
        for row in rows
    ]  # fmt: skip
    return write_lines(folder / 'a_vg.json', lines)


def _write_instances(folder, rows):
    """Write `instances.json`, and return gRefCOCO's references into it."""
    refs, objects = [], []
    for n, row in enumerate(rows):
        ids = list(range(len(objects), len(objects) + len(row['boxes'])))
        objects += [dict(id=i, image_id=n, bbox=b) for i, b in zip(ids, row['boxes'], strict=True)]
        sentences = [dict(sent=row['text'])]
        refs.append(dict(ann_id=ids or [-1], image_id=n, split='val', sentences=sentences))
    images = [_image(row, id=n) for n, row in enumerate(rows)]
    write_json(folder / 'instances.json', dict(images=images, annotations=objects))
    return refs


@writer()
def grefs_json(folder, rows):
    return write_json(folder / 'grefs(unc).json', _write_instances(folder, rows))


@writer()
def grefs_pickle(folder, rows):
    (folder / 'grefs(unc).p').write_bytes(pickle.dumps(_write_instances(folder, rows)))
    return folder / 'grefs(unc).p'


@writer()
def mdetr_grefcoco(folder, rows):
    no_target = dict(bbox=[0, 0, 0, 0], category_id=-1, iscrowd=-1, empty=True)
    annotations = [
        dict(annotation, image_id=n, tokens_positive=[[0, 3]])
        for n, row in enumerate(rows)
        for annotation in [dict(bbox=box, empty=False) for box in row['boxes']] or [no_target]
    ]
    images = [_image(row, id=n, caption=row['text']) for n, row in enumerate(rows)]
    return write_json(folder / 'a.json', dict(images=images, annotations=annotations))


@writer(counts=[1])
def transvg(folder, rows):
    torch.save([(r['image'], '', r['boxes'][0], r['text'], []) for r in rows], folder / 'a.pth')
    return folder / 'a.pth'
