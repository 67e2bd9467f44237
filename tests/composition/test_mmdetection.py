"""The encoder inside a detector, and MMDetection's RefCOCO reader in front of our model."""

import json
import pickle
import re
import shutil
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from mmpretrain.registry import DATASETS
from pycocotools import mask as coco_mask

import vlc_mm
from tests.composition.examples import PAGE, TINY, execute, save, shell, tools_of
from tests.manual import block
from tests.models import plain
from tests.runs import Job
from tests.support import as_flags, assert_near
from vlc_mm import InputError
from vlc_mm.apis import load_config
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.datasets import RefCOCOGrounding

pytestmark = pytest.mark.slow

SMALL_DETECTOR = {
    **TINY,
    'model.neck.in_channels': [64],
    'model.encoder.num_layers': 1,
    'model.decoder.num_layers': 1,
}
REFER_CONFIG = """
_base_ = 'vlc_mm::vlc/vlc_base_grounding_refcoco.py'

refcoco = dict(
    type='mmdet.RefCocoDataset',
    data_root='data/coco',
    data_prefix=dict(img_path='train2014'),
    ann_file='refcoco/instances.json',
    split_file='refcoco/refs(unc).p',
    text_mode='original',  # Every text. Its default draws one for each object, once.
)
training = dict(_delete_=True, type='MMDetGrounding', pipeline=_base_.train_pipeline)
testing = dict(training, pipeline=_base_.test_pipeline, test_mode=True)
train_dataloader = dict(dataset=dict(training, dataset=dict(refcoco, split='train')))
val_dataloader = dict(dataset=dict(testing, dataset=dict(refcoco, split='val')))
test_dataloader = dict(dataset=dict(testing, dataset=dict(refcoco, split='testA')))
"""


def save_refer_config():
    Path('refer.py').write_text(REFER_CONFIG)
    return Path('refer.py').absolute()


def detection_batch(*sizes):
    samples = [
        DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))
        for size in sizes
    ]
    for sample in samples:
        boxes = torch.tensor([[2.0, 3, 20, 25]])
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([1]))
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
    return dict(inputs=images, data_samples=samples)


def test_a_detector_sees_through_the_pretrained_encoder(project):
    config = Config.fromfile(save('mine.py', "'mmdet::"))
    config.merge_from_dict({**SMALL_DETECTOR, 'model.backbone.img_size': (48, 80)})
    init_default_scope('mmdet')
    detector = MODELS.build(config.model)
    detector.init_weights()
    batch = detector.data_preprocessor(detection_batch((41, 70), (35, 30)), True)
    [features] = detector.backbone(batch['inputs'])
    assert features.shape == (2, 64, 6, 10)

    whole = vlc_mm.load_model('pretrain.pth', backbone=dict(img_size=(48, 80))).backbone
    for image, ours in zip(batch['inputs'], features, strict=True):
        patches = plain.encode(whole, image, torch.zeros(0, dtype=torch.long))[2]
        assert_near(ours.permute(1, 2, 0), patches.view(6, 10, 64))

    detector.parse_losses(detector(**batch, mode='loss'))[0].backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in detector.backbone.parameters())
    with torch.no_grad():
        [sample] = detector.eval().test_step(detection_batch((23, 100)))
    assert sample.pred_instances.bboxes.shape == (100, 4)


@pytest.mark.extended
def test_mmdetections_tool_trains_it(project, scenes):
    instances = json.loads((scenes / 'refcoco/instances.json').read_text())
    for annotation in instances['annotations']:
        annotation.update(category_id=1, area=annotation['bbox'][2] ** 2)
    instances['categories'] = [dict(id=1, name='person')]
    (project / 'instances.json').write_text(json.dumps(instances))
    save('mine.py', "'mmdet::")
    execute('flat.py')
    data = {'ann_file': project / 'instances.json', 'data_prefix.img': 'train2014', 'indices': 2}
    data['pipeline.3.transforms'] = '[[]]'  # It would enlarge the scenes to 800 pixels.
    options = {f'train_dataloader.dataset.{key}': value for key, value in data.items()}
    options.update(SMALL_DETECTOR, val_cfg=None, val_dataloader=None, val_evaluator=None)
    options['train_cfg.max_epochs'] = 1
    shell(block(PAGE, 'bash', '$MMDET'), *as_flags(options), MMDET=tools_of(mmdet))
    key = 'backbone.transformer.blocks.0.fc1.weight'
    trained, start = map(read_checkpoint, ['work_dirs/flat/epoch_1.pth', 'pretrain.pth'])
    assert 0 < (trained['state_dict'][key] - start['state_dict'][key]).abs().max() < 1e-4


def test_their_reader_trains_and_scores_as_ours_does(project):
    file = save_refer_config()
    options = {**TINY, 'image_size': 48}
    options.update({f'{stage}_dataloader.num_workers': 0 for stage in ('train', 'val', 'test')})
    short = {'train_cfg.max_iters': 2, 'train_cfg.global_batch_size': 8}
    here = dict(variables=lambda rank: {'PWD': project})
    flags = as_flags({**options, **short, 'load_from': 'pretrain.pth'})
    assert 'box_accuracy' in Job('train', file, *flags, **here).ends_with(0)

    ours = project / 'ours.py'
    ours.write_text("_base_ = 'vlc_mm::vlc/vlc_base_grounding_refcoco.py'")
    logs = [
        Job('test', config, 'work_dirs/refer/iter_2.pth', *as_flags(options), **here).ends_with(0)
        for config in (file, ours)
    ]
    [count, *scores], expected = (re.search(r'testA +(\d.*)', log)[1].split() for log in logs)
    assert [count, *scores] == expected
    assert float(scores[-1]) > 0


def their_validation_set(root):
    config = load_config(save_refer_config(), {'data_root': str(root)})
    return DATASETS.build(config.val_dataloader.dataset)


def test_the_boxes_of_real_masks_are_the_annotated_ones(project, real_data):
    root = real_data / 'refcoco-mini'
    found = []
    for data in (their_validation_set(root), RefCOCOGrounding(str(root), 'refcoco_val')):
        records = map(data.get_data_info, range(len(data)))
        found.append(
            sorted((r['img_path'], r['segmentation'], *r['gt_bboxes'][0]) for r in records)
        )
    assert [row[:2] for row in found[0]] == [row[:2] for row in found[1]]
    np.testing.assert_allclose(*([row[2:] for row in rows] for rows in found), atol=0.02)


@pytest.fixture
def with_mask(project, scenes):
    """A copy of the scenes with one validation expression, whose object has this mask."""

    def write(segmentation):
        root = shutil.copytree(scenes, project / 'edited')
        refs, instances = root / 'refcoco/refs(unc).p', root / 'refcoco/instances.json'
        ref = next(ref for ref in pickle.loads(refs.read_bytes()) if ref['split'] == 'val')
        refs.write_bytes(pickle.dumps([{**ref, 'sentences': [dict(raw='It')]}]))
        content = json.loads(instances.read_text())
        content['annotations'][ref['ann_id']]['segmentation'] = segmentation
        instances.write_text(json.dumps(content))
        return root

    return write


@pytest.mark.parametrize('compressed', [False, True])
def test_a_run_length_mask(with_mask, compressed):
    # Rows 5 to 8 of columns 2 and 3.
    mask = dict(size=[64, 64], counts=[2 * 64 + 5, 4, 60, 4, 55 + 60 * 64])
    if compressed:
        mask['counts'] = coco_mask.frPyObjects(mask, 64, 64)['counts'].decode()
    record = their_validation_set(with_mask(mask)).get_data_info(0)
    assert (record['text'], record['gt_bboxes'].tolist()) == ('it', [[2, 5, 4, 9]])


def test_a_missing_mask_or_file_is_named(with_mask):
    with pytest.raises(InputError, match=r"refs\(unc\)\.p, image \d+, 'it': .* no mask"):
        their_validation_set(with_mask([]))
    with pytest.raises(InputError, match=r'nowhere/refcoco/refs\(unc\)\.p.*data_root=FOLDER'):
        their_validation_set('nowhere')
