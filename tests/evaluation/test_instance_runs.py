"""Whole runs on texts with no target, several, and phrases, scored again by the stock tools."""

import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.evaluation.predictions import (
    SIZE,
    predicted,
    score_by_pycocotools,
    score_by_stock_flickr,
    score_by_stock_grefcoco,
    to_xywh,
    write_coco,
)
from tests.runs import Job
from tests.support import ROOT, VOCABULARY, small_siglip
from vlc_mm import apis
from vlc_mm.evaluation import DumpPredictions
from vlc_mm.training import grounding_test_hook

pytestmark = pytest.mark.slow

CAPTION, SPANS = 'a cat on a mat', [[0, 5], [9, 14]]
# Large boxes, some of which even an untrained model finds.
BOXES = [
    [0, 0, 300, 200],
    [0, 0, 180, 200],
    [120, 0, 300, 200],
    [0, 0, 300, 120],
    [0, 80, 300, 200],
]
NUM_PHOTOS = 11


def describe_photo(index):
    return dict(id=index, file_name=f'{index}.png', height=SIZE[0], width=SIZE[1])


def choose_boxes(index, count):
    return [BOXES[(index + step) % len(BOXES)] for step in range(count)]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_grefcoco(root):
    """Both layouts. Photo n has n % 3 targets."""
    splits = ['train'] * 3 + ['val'] * 3 + ['testA'] * 3 + ['testB'] * 2
    objects, refs, files = [], [], {split: dict(images=[], annotations=[]) for split in splits}
    for index, split in enumerate(splits):
        own = [
            dict(id=10 * index + number, image_id=index, category_id=1, bbox=to_xywh(box))
            for number, box in enumerate(choose_boxes(index, index % 3))
        ]
        for each in own:
            x, y, width, height = each['bbox']
            objects.append(dict(each, segmentation=[[x, y, x + width, y, x, y + height]]))
        ids = [each['id'] for each in own] or [-1]
        refs.append(dict(image_id=index, ann_id=ids, split=split, sentences=[dict(sent='the cat')]))
        nothing = dict(id=10 * index, image_id=index, category_id=-1, bbox=[0] * 4, empty=True)
        image = dict(describe_photo(index), caption='the cat', dataset_name='grefcoco')
        files[split]['images'].append(image)
        files[split]['annotations'] += own or [nothing]
    images = [describe_photo(index) for index in range(NUM_PHOTOS)]
    write_json(root / 'grefcoco/instances.json', dict(images=images, annotations=objects))
    write_json(root / 'grefcoco/grefs(unc).json', refs)
    for split, content in files.items():
        write_json(root / f'mdetr_annotations/finetune_grefcoco_{split}.json', content)


def write_flickr(root):
    for split, photos in dict(train=range(3), val=range(3, 6), test=range(6, NUM_PHOTOS)).items():
        images, annotations = [], []
        for index in photos:
            spans = [[span] for span in SPANS[: 1 + (index % 3 > 0)]]
            images.append(dict(describe_photo(index), caption=CAPTION, tokens_positive_eval=spans))
            for number, box in enumerate([[0, 0, 20, 20], *choose_boxes(index, index % 3)]):
                phrase = dict(tokens_positive=spans[number > 0], phrase_ids=int(number > 0))
                place = dict(id=len(annotations), image_id=index, category_id=1)
                annotations.append(dict(place, bbox=to_xywh(box), **phrase))
        content = dict(images=images, annotations=annotations)
        write_json(root / f'final_flickr_separateGT_{split}.json', content)


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    root, random = tmp_path_factory.mktemp('data'), np.random.default_rng(0)
    (root / 'train2014').mkdir()
    (root / 'flickr30k_images').symlink_to('train2014')
    for index in range(NUM_PHOTOS):
        pixels = Image.fromarray(random.integers(256, size=(2, 3, 3), dtype=np.uint8))
        pixels.resize(SIZE[::-1]).save(root / f'train2014/{index}.png')
    (root / 'vocab.txt').write_text('\n'.join(VOCABULARY))
    write_grefcoco(root)
    write_flickr(root)
    pairs = [
        dict(img_path=f'{index}.png', category=name, gt_bboxes=choose_boxes(index, (index + n) % 3))
        for index in range(NUM_PHOTOS)
        for n, name in enumerate(['cat', 'dog'])
    ]
    for pair in pairs[::5]:
        pair['crowd_bboxes'] = [[0, 0, 200, 200]]
    write_coco(pairs, root / 'instances.json')
    return root


def load_shrunken(name, root, folder):
    options = {'data_root': str(root), 'image_size': 32, 'work_dir': str(folder)}
    config = apis.load_config(f'vlc_mm::vlc/vlc_base_grounding_{name}.py', options)
    config.model.update(tokenizer=str(root / 'vocab.txt'), init_cfg=None)
    config.model.backbone.update(arch='tiny', patch_size=8, vocab_size=32)
    config.train_cfg.update(max_epochs=None, max_iters=1, global_batch_size=3)
    for stage in ('train', 'val', 'test'):
        config[f'{stage}_dataloader'].update(num_workers=0, batch_size=3)
    return config


@pytest.fixture(scope='module')
def trained(root, tmp_path_factory):
    """The work directories of a gRefCOCO model, and of one trained only on phrases' boxes."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ('grefcoco', 'flickr30k_entities')}
    for name, folder in folders.items():
        torch.manual_seed(0)
        apis.train(load_shrunken(name, root, folder))
    return folders


def test_both_layouts_of_grefcoco_give_the_same_scores(root, trained, tmp_path):
    official, mdetr = (
        apis.evaluate(load_shrunken(name, root, tmp_path), trained['grefcoco'])
        for name in ('grefcoco', 'grefcoco_mdetr')
    )
    assert {'val/f1', 'testA/no_target_accuracy', 'testB/mask_miou'} <= official.keys()
    assert official['min_score'] != 0.5  # Validation chose it.
    boxes = {name: score for name, score in official.items() if 'mask' not in name}
    assert {name.removeprefix('finetune_grefcoco_'): v for name, v in mdetr.items()} == boxes


def test_one_rank_and_three_equal_the_stock_tools(root, trained, tmp_path):
    config = load_shrunken('grefcoco', root, tmp_path)
    files = ('instances.json', 'final_flickr_separateGT_test.json')
    expressions = config.test_dataloader.dataset
    datasets = [expressions, *(dict(expressions, ann_file=file, split=None) for file in files)]
    config.test_dataloader.dataset = dict(type='ConcatDataset', datasets=datasets)
    config.test_evaluator = [
        dict(type='GroundingMetric'),
        dict(type='GroundingMetric', prefix='mmdet', f1_protocol='mmdet'),
    ]
    checkpoint = trained['grefcoco']
    scores = apis.evaluate(config, checkpoint, out=str(tmp_path / 'one.json'))
    saved = json.loads((tmp_path / 'one.json').read_text())
    assert len(saved) == 35

    texts = [s for s in saved if 'gt_bboxes' in s and (s['gt_bboxes'] or 'crowd_bboxes' not in s)]
    expected = {f'mmdet/{k}': v for k, v in score_by_stock_grefcoco(texts, tmp_path).items()}
    expected |= score_by_pycocotools([s for s in saved if 'category' in s], root / files[0])
    expected |= score_by_stock_flickr([s for s in saved if 'phrase_spans' in s])
    assert all(0 < expected[name] < 1 for name in ('mmdet/f1', 'ap', 'phrase_recall_1'))
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9)

    config.dump(tmp_path / 'config.py')
    flags = ('--out', tmp_path / 'three.json', '--out-item', 'metrics')
    Job('test', tmp_path / 'config.py', checkpoint, *flags, ranks=3).ends_with(0)
    assert json.loads((tmp_path / 'three.json').read_text()) == pytest.approx(scores, abs=1e-6)


def test_flickr30k_entities_is_scored_and_drawn(root, trained, tmp_path):
    config = load_shrunken('flickr30k_entities', root, tmp_path)
    config.default_hooks.visualization.update(enable=True, interval=4, out_dir=str(tmp_path))
    scores = apis.evaluate(config, trained['flickr30k_entities'], out=str(tmp_path / 'a.json'))
    saved = json.loads((tmp_path / 'a.json').read_text())
    assert [len(each['phrase_spans']) for each in saved] == [1, 2, 3, 1, 2]
    assert scores == pytest.approx(score_by_stock_flickr(saved))
    assert len(list(tmp_path.glob('*.png'))) == 2


def test_a_model_with_no_threshold_is_scored_on_every_text(root, trained, tmp_path):
    config = load_shrunken('grefcoco', root, tmp_path)
    scores = apis.evaluate(config, trained['flickr30k_entities'], out=str(tmp_path / 'a.json'))
    saved = json.loads((tmp_path / 'a.json').read_text())
    assert scores['min_score'] == 0.5 and all('pred_instance_bboxes' in each for each in saved)
    assert 'has no threshold' in next(tmp_path.glob('*/*.log')).read_text()


def test_a_category_goes_through_siglips_text_tower_once(root, tmp_path, stems, monkeypatch):
    small_siglip(tmp_path / 'siglip')
    options = {'data_root': str(root), 'image_size': 32, 'work_dir': str(tmp_path)}
    config = apis.load_config('vlc_mm::vlc/vlc_siglip_grounding_untrained.py', options)
    files = dict(
        ann_file='instances.json', data_prefix='train2014', label_map=dict(dog='a red dog')
    )
    config.test_dataloader.update(num_workers=0, batch_size=3, dataset=dict(files, indices=6))

    def predict():
        apis.evaluate(config, tmp_path / 'siglip', out=str(tmp_path / 'a.json'))
        return [each['pred_score'] for each in json.loads((tmp_path / 'a.json').read_text())]

    shared = predict()
    assert stems['text_stem'] == 2
    monkeypatch.setattr(grounding_test_hook, '_remember_text_states', lambda model: None)
    np.testing.assert_allclose(predict(), shared, atol=1e-5)
    assert stems['text_stem'] == 6


def test_the_baselines_are_one_box_and_none(tmp_path, monkeypatch, capsys):
    left, right = [0, 0, 100, 100], [150, 0, 250, 100]
    cases = [
        ([], [[*left, 0.2]], 0.9),
        ([], [[*left, 0.3]], -0.9),
        ([left], [[*left, 0.9]], 0.5),
        ([left, right], [[*left, 0.8], [*right, 0.7]], 0.4),
    ]
    samples = [
        predicted(truths, candidates, pred_score=[cosine], category='cat', img_path=f'{n}.png')
        for n, (truths, candidates, cosine) in enumerate(cases)
    ]
    monkeypatch.chdir(tmp_path)
    dump = DumpPredictions('predictions.json')
    dump.process(None, samples)
    dump.evaluate(len(samples))
    tool = 'tools/analysis/instance_baselines.py'
    monkeypatch.setattr(sys, 'argv', [tool, 'predictions.json', '--presence-min-area', '0.02'])
    runpy.run_path(str(ROOT / sys.argv[0]), run_name='__main__')
    rows = [re.split(r'\s\s+', line) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == [
        ['model', '1.000', '1.000', '1.000', '1.000', '1.000'],
        ['one box', '0.250', '0.000', '1.000', f'{2 / 3 * 67 / 101:.3f}', '0.500'],
        ['always empty', '0.500', '1.000', '0.000', '0.000', '0.500'],
    ]
