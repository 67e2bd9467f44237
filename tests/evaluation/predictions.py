"""Random grounding predictions, and their scores by the stock tools from files on disk."""

import json
from pathlib import Path

import numpy as np
import torch
from mmdet.evaluation import Flickr30kMetric, gRefCOCOMetric
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIZE = (200, 300)


def draw_boxes(random, count):
    corners = random.uniform(0, [200, 120], (count, 2))
    return np.hstack([corners, corners + random.uniform(15, 80, (count, 2))]).astype(np.float32)


def draw_candidates(random, truths):
    """Noisy copies of the true boxes, and stray boxes that mostly score less: `(P, 5)`."""
    strays = draw_boxes(random, random.integers(1, 3))
    boxes = np.vstack([truths + random.normal(0, 3.5, truths.shape), strays])
    scores = np.hstack([random.beta(5, 2, len(truths)), random.beta(2, 4, len(strays))])
    return torch.tensor(np.column_stack([boxes, scores])[np.argsort(-scores)]).float()


def predicted(truths, candidates, **fields):
    candidates = torch.as_tensor(candidates).float()
    sample = dict(
        text='it',
        img_path='absent.png',
        ori_shape=SIZE,
        gt_bboxes=np.array(truths, np.float32).reshape(-1, 4),
        pred_bboxes=candidates[:1, :4],
        pred_instance_bboxes=candidates[:, :4],
        pred_instance_scores=candidates[:, 4],
        min_score=0.5,
    )
    return sample | fields


def draw_expressions(count, sizes=(0, 1, 2, 3), seed=0, **fields):
    random = np.random.default_rng(seed)
    truths = [draw_boxes(random, random.choice(sizes)) for _ in range(count)]
    return [predicted(each, draw_candidates(random, each), **fields) for each in truths]


def draw_categories(photos, seed=0, **fields):
    """A sample for each photo and each of four categories. Some have crowds, and no yak is seen."""
    random, samples = np.random.default_rng(seed), []
    for photo in range(photos):
        for name in ('cat', 'dog', 'cow', 'yak'):
            truths = draw_boxes(random, random.choice([0, 0, 1, 3]) * (name != 'yak'))
            crowds = draw_boxes(random, int(random.random() < 0.2))
            candidates = draw_candidates(random, np.vstack([truths, crowds]))
            place = dict(img_path=f'{photo}.png', text=name, category=name)
            place |= dict(crowd_bboxes=crowds) if len(crowds) else {}
            samples.append(predicted(truths, candidates, **place, **fields))
    return samples


def draw_captions(count, seed=0, **fields):
    random, samples = np.random.default_rng(seed), []
    for _ in range(count):
        sample = predicted(
            [], [[0, 0, 9, 9, 0.5]], text='a cat and two dogs by the trees', **fields
        )
        del sample['gt_bboxes']
        spans, truths, candidates = [], [], []
        for span in [[0, 5], [10, 18], [22, 31]][: random.integers(1, 4)]:
            boxes = draw_boxes(random, random.integers(1, 4))
            ranked = torch.cat([draw_candidates(random, draw_boxes(random, 0)) for _ in range(8)])
            ranked[random.geometric(0.3) % len(ranked) - 1, :4] = torch.tensor(boxes[-1]) + 2
            ranked[:, 4] = torch.linspace(0.9, 0.1, len(ranked))
            spans += [span] * len(boxes)
            truths += [*boxes]
            candidates += [ranked] * len(boxes)
        phrases = dict(phrase_spans=spans, phrase_bboxes=np.array(truths))
        samples.append(dict(sample, **phrases, pred_phrase_instances=candidates))
    return samples


def to_xywh(box):
    x1, y1, x2, y2 = map(float, box)
    return [x1, y1, x2 - x1, y2 - y1]


def score_by_stock_grefcoco(samples, folder: Path):
    annotations = []
    for index, sample in enumerate(samples):
        objects = [dict(category_id=1, bbox=to_xywh(box)) for box in sample['gt_bboxes']]
        for each in objects or [dict(category_id=-1, bbox=[0, 0, 0, 0])]:
            annotations.append(dict(each, image_id=index, id=len(annotations)))
    images = [dict(id=index) for index in range(len(samples))]
    (file := folder / 'gref.json').write_text(
        json.dumps(dict(images=images, annotations=annotations))
    )
    metric = gRefCOCOMetric(str(file), thresh_score=samples[0]['min_score'])
    for index, sample in enumerate(samples):
        boxes, scores = sample['pred_instance_bboxes'], sample['pred_instance_scores']
        instances = dict(bboxes=torch.as_tensor(boxes), scores=torch.as_tensor(scores))
        metric.process({}, [dict(img_id=index, pred_instances=instances)])
    scores = metric.compute_metrics(metric.results)
    names = dict(f1='F1_score', no_target_accuracy='N_acc', target_accuracy='T_acc')
    return {ours: scores[theirs] for ours, theirs in names.items()}


def score_by_stock_flickr(samples):
    metric = Flickr30kMetric(prefix='')
    for sample in samples:
        spans = [tuple(span) for span in sample['phrase_spans']]
        phrases = sorted(set(spans))
        ranked = [torch.as_tensor(sample['pred_phrase_instances'][spans.index(p)]) for p in phrases]
        labels = torch.tensor([label for label, rows in enumerate(ranked) for _ in rows])
        caption = dict(
            pred_instances=dict(bboxes=torch.cat(ranked)[:, :4], labels=labels),
            gt_instances=dict(bboxes=torch.as_tensor(sample['phrase_bboxes'])),
            phrase_ids=[phrases.index(span) for span in spans],
            phrases=phrases,
        )
        metric.process({}, [caption])
    recalls = metric.compute_metrics(metric.results)
    return {f'phrase_recall_{k}': recalls[str(k)]['all'] for k in (1, 5, 10)}


def write_coco(samples, path: Path):
    photos = list(dict.fromkeys(sample['img_path'] for sample in samples))
    names = sorted({sample['category'] for sample in samples})
    annotations = []
    for sample in samples:
        for key, is_crowd in (('gt_bboxes', 0), ('crowd_bboxes', 1)):
            for box in map(to_xywh, sample.get(key, ())):
                annotation = dict(
                    id=len(annotations) + 1,
                    image_id=photos.index(sample['img_path']),
                    category_id=names.index(sample['category']) + 1,
                )
                annotations.append(
                    dict(annotation, bbox=box, area=box[2] * box[3], iscrowd=is_crowd)
                )
    size = dict(height=SIZE[0], width=SIZE[1])
    images = [dict(id=index, file_name=photo, **size) for index, photo in enumerate(photos)]
    categories = [dict(id=index, name=name) for index, name in enumerate(names, 1)]
    path.write_text(
        json.dumps(dict(info={}, images=images, annotations=annotations, categories=categories))
    )
    return path


def score_by_pycocotools(samples, path: Path):
    truth = COCO(str(path))
    photos = {image['file_name']: image['id'] for image in truth.imgs.values()}
    names = {category['name']: category['id'] for category in truth.cats.values()}
    results = [
        dict(
            image_id=photos[Path(sample['img_path']).name],
            category_id=names[sample['category']],
            bbox=to_xywh(box),
            score=float(score),
        )
        for sample in samples
        for box, score in zip(
            sample['pred_instance_bboxes'], sample['pred_instance_scores'], strict=True
        )
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), 'bbox')
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(ap=evaluation.stats[0], ap50=evaluation.stats[1])
