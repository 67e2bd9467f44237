"""Saved grounding predictions, and the reports made from them."""

import json

import numpy as np

from vlc_mm.analysis.report import write_report
from vlc_mm.evaluation import DumpPredictions
from vlc_mm.evaluation.masks import (
    encode_mask,
)

SIZE = (60, 100)
WHOLE = encode_mask(np.ones(SIZE))


def record(**fields):
    boxes = dict(gt_bboxes=[[10, 10, 50, 40]], pred_bboxes=[[60, 20, 90, 50]])
    plain = dict(text='the cat', img_path='absent.png', ori_shape=SIZE, split='val')
    return {**boxes, **plain, 'pred_affinity': [[0, 0], [0, 1]], **fields}


def save_records(folder, records, name='run.json'):
    (folder / name).write_text(json.dumps(records))
    return folder / name


def render(folder, records, name='run.json', **options):
    write_report(
        save_records(folder, records, name), folder / 'out.html', parser='rules', **options
    )
    return (folder / 'out.html').read_text('utf-8')


def dump_samples(samples, path):
    dump = DumpPredictions(str(path))
    dump.process(None, samples)
    dump.evaluate(len(samples))
    return path
