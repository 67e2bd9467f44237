import inspect
import json
import re
import textwrap
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from torchvision.ops import box_iou

from tests.support import ROOT, python, write_lines
from vlc_mm.datasets import GroundingDataset
from vlc_mm.datasets.refcoco import HELD_OUT_SPLITS
from vlc_mm.evaluation import GroundingMetric, PretrainingMetric
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.submissions import SubmissionMetric


def score(metric, samples):
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def load_docstring_example(base, name):
    code = re.search(r'```python\n(.*?)```', inspect.getdoc(base), re.DOTALL)[1]
    registry = Mock(register_module=lambda: lambda cls: cls)
    namespace = {'METRICS': registry, 'json': json, base.__name__: base}
    exec(textwrap.dedent(code), namespace)
    return namespace[name]


def test_the_examples_of_the_base_classes_work(tmp_path):
    metric = load_docstring_example(GatheredMetric, 'CountError')()
    samples = [dict(pred_label=3, gt_label=1), dict(pred_label=2, gt_label=2)]
    assert score(metric, samples) == {'mean_error': 1}

    metric = load_docstring_example(SubmissionMetric, 'ExactMatch')(str(tmp_path / 'a.json'))
    samples = [dict(pred_answer=answer, gt_answer=['cat']) for answer in ('cat', 'dog')]
    assert score(metric, [*samples, dict(pred_answer='cow')]) == {'exact_match': 0.5}
    assert json.loads((tmp_path / 'a.json').read_text()) == ['cat', 'dog', 'cow']


def test_box_accuracy_for_each_of_the_eight_splits():
    truths = torch.rand(400, 4).cumsum(1) * 100
    boxes = truths + 12 * torch.randn(400, 4)
    splits = np.random.choice(HELD_OUT_SPLITS, 400)
    samples = [
        dict(split=str(split), pred_bboxes=box[None], gt_bboxes=truth[None].numpy())
        for split, box, truth in zip(splits, boxes, truths, strict=True)
    ]
    hits = (box_iou(boxes, truths).diag() >= 0.5).numpy()
    expected = {f'{split}/box_accuracy': hits[splits == split].mean() for split in HELD_OUT_SPLITS}
    assert 0.2 < hits.mean() < 0.9
    assert score(GroundingMetric(), samples) == pytest.approx(
        {**expected, 'box_accuracy': hits.mean()}
    )


@pytest.mark.parametrize(('right', 'accuracy'), [(5.0, 1), (4.99, 0)])
def test_an_iou_of_exactly_one_half_counts(right, accuracy):
    sample = dict(
        pred_bboxes=torch.tensor([[0, 0, right, 10]]), gt_bboxes=np.array([[0, 0, 10, 10]])
    )
    assert score(GroundingMetric(), [sample]) == {'box_accuracy': accuracy}


@pytest.mark.slow
def test_masks_on_cocos_real_polygons_and_crowds(real_data, tmp_path):
    root = real_data / 'coco-tiny'
    coco = COCO(str(root / 'annotations/instances_val2017.json'))
    objects = list(coco.anns.values())
    assert any(each['iscrowd'] for each in objects)
    rows = [{**o, 'image': coco.imgs[o['image_id']]['file_name'], 'text': 'it'} for o in objects]
    data = GroundingDataset(
        write_lines(tmp_path / 'a.jsonl', rows), data_prefix=str(root / 'val2017')
    )
    samples, counts = [], []
    for index, each in enumerate(objects):
        truth = coco.annToMask(each).astype(bool)
        predicted = np.roll(truth, 4, axis=1) & (index % 7 > 0)
        counts.append([(truth & predicted).sum(), (truth | predicted).sum()])
        boxes, masks = torch.tensor(data[index]['gt_bboxes']), torch.tensor(predicted[None])
        samples.append({**data[index], 'pred_bboxes': boxes, 'pred_masks': masks})
    shared, either = np.array(counts).T
    expected = dict(
        mask_ciou=shared.sum() / either.sum(), mask_miou=(shared / either.clip(1)).mean()
    )
    assert score(GroundingMetric(), samples) == pytest.approx({'box_accuracy': 1, **expected})


def test_pretraining_weighs_every_token_alike():
    objectives = [
        dict(mlm=dict(losses=[1, 2, 3], correct=[True, False, False]), mim=dict(losses=[0.5])),
        dict(mlm=dict(losses=[], correct=[]), mim=dict(losses=[0.2])),
        dict(mlm=dict(losses=[6], correct=[False]), mim=dict(losses=[0.2])),
    ]
    scores = score(PretrainingMetric(), [dict(objectives=each) for each in objectives])
    assert scores == pytest.approx(dict(mlm_loss=3, mlm_accuracy=0.25, mim_loss=0.3))


@pytest.mark.extended
@pytest.mark.slow
def test_the_controls_resample_photos_not_expressions(tmp_path):
    import mmengine

    def dump(name, right_on):
        rows = [
            dict(
                img_path=f'{photo}.jpg',
                ori_shape=[100, 200],
                gt_bboxes=[[0, 0, 50, 50] if photo < 3 else [100, 50, 200, 100]],
            )
            for photo in range(4)
            for _ in range(50)
        ]
        for row in rows:
            row['pred_bboxes'] = row['gt_bboxes'] if row['img_path'] in right_on else [[0, 0, 1, 1]]
        mmengine.dump(rows, tmp_path / name)
        return tmp_path / name

    files = dump('real.json', ['0.jpg', '1.jpg']), dump('shuffled.json', [])
    printed = python(ROOT / 'tools/analysis/grounding_controls.py', *files).stdout
    assert 'difference    0.500  [0.000, 1.000]' in printed
    assert 'constant box  0.750' in printed
