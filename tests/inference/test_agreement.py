"""The command line, Python, MMPretrain's inferencers, the test tool and ONNX Runtime."""

import json
from pathlib import Path

import mmpretrain as mm
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.exported import facts_of, run_exported, session_of
from tests.shelf import CONFIGS
from tests.support import ARCH, ROOT, small_vilt, write_lines
from vlc_mm import Predictor
from vlc_mm.apis import load_config

pytestmark = pytest.mark.usefixtures('desk')
PHOTOS = [f'photos/{number}.jpg' for number in range(1, 6)]
TEXTS = ['the red shape', 'the circle', 'a small blue shape left', 'red', 'the large square']
ROWS = [dict(image=photo, text=text) for photo, text in zip(PHOTOS, TEXTS, strict=True)]


def by_the_test_tool(command, config, checkpoint, rows, kind=None):
    config = load_config(config) if isinstance(config, Path) else config
    data = config.test_dataloader.dataset
    file = write_lines(Path('rows.jsonl').absolute(), rows)
    dataset = dict(type=kind or data.type, ann_file=file, pipeline=data.pipeline, test_mode=True)
    config.test_dataloader.update(batch_size=2, num_workers=0)
    config.test_dataloader.dataset, config.test_evaluator = dataset, []
    config.dump('tested.py')
    command(f'test tested.py {checkpoint} --out out.json')
    return json.loads(Path('out.json').read_text())


def by_the_command(command, name, checkpoint):
    return [*map(json.loads, command(f'{name} {checkpoint} rows.jsonl --json')[0])]


def by_onnx_runtime(command, checkpoint):
    pytest.importorskip('onnxscript')
    command(f'export {checkpoint} model.onnx')
    return run_exported('model.onnx', PHOTOS, TEXTS)


def assert_agree(first, *others):
    first = np.array(first).reshape(len(PHOTOS), -1)
    assert len(np.unique(first.round(4), axis=0)) > 2, 'The inputs make no difference.'
    for other in others:
        np.testing.assert_allclose(np.array(other).reshape(first.shape), first, 1e-4, 2e-5)


@pytest.mark.slow
def test_grounding(command):
    rows, config = [dict(row, bbox=[1, 1, 9, 9]) for row in ROWS], CONFIGS['grounding']
    tested = by_the_test_tool(command, config, 'grounding.pth', rows, 'GroundingDataset')
    printed = by_the_command(command, 'ground', 'grounding.pth')
    returned = Predictor('grounding.pth').ground(PHOTOS, TEXTS)
    inferred = mm.VisualGroundingInferencer(config.stem, 'grounding.pth')(PHOTOS, TEXTS, True, 3)
    boxes = [row['pred_bboxes'] for row in tested]
    scores = [row['pred_score'] for row in tested]
    assert_agree(
        boxes,
        [row['box'] for row in printed],
        [found.box for found in returned],
        [sample.pred_bboxes.numpy() for sample in inferred],
    )
    assert_agree(scores, [row['score'] for row in printed], [found.score for found in returned])
    assert [[found.encoded_mask] for found in returned] == [row['pred_masks'] for row in tested]

    run = by_onnx_runtime(command, 'grounding.pth')
    sizes = [ImageOps.exif_transpose(Image.open(photo)).size * 2 for photo in PHOTOS]
    assert_agree(boxes, run['box'] * sizes)
    assert_agree(scores, run['score'])


def vilt_config():
    small_vilt('QuestionAnswering', Path('vilt'))
    backbone = dict(arch=dict(ARCH, _delete_=True), img_size=32, patch_size=8, vocab_size=20)
    options = {'model.backbone': backbone, 'test_dataloader.dataset.pipeline.1.patch_size': 8}
    return load_config(ROOT / 'configs/vlc/vilt_b32_vqa.py', {'image_size': 32, **options})


@pytest.mark.slow
@pytest.mark.parametrize('task', ['vqa', 'generation', 'vilt'])
@pytest.mark.filterwarnings('ignore:.*model does not know')
def test_questions(command, task):
    config, checkpoint = (
        (vilt_config(), './vilt') if task == 'vilt' else (CONFIGS[task], f'{task}.pth')
    )
    rows = [dict(image=row['image'], question=row['text'], answer='red') for row in ROWS]
    tested = by_the_test_tool(command, config, checkpoint, rows)
    printed = by_the_command(command, 'ask', checkpoint)
    returned = Predictor(checkpoint).ask(PHOTOS, TEXTS)
    answers = [row['pred_answer'] for row in tested]
    scores = np.log([row['pred_score'] for row in tested])
    assert answers == [row['answer'] for row in printed] == [found.answer for found in returned]
    assert_agree(scores, np.log([r['score'] for r in printed]), np.log([f.score for f in returned]))
    if task != 'vilt':
        inferred = mm.VisualQuestionAnsweringInferencer(config.stem, checkpoint)(
            PHOTOS, TEXTS, True
        )
        assert answers == [sample.pred_answer for sample in inferred]
        assert_agree(scores, torch.cat([sample.pred_score for sample in inferred]).log())
    if task == 'vqa':
        run = by_onnx_runtime(command, checkpoint)
        assert answers == [facts_of(session_of('model.onnx'))['answers'][i] for i in run['answer']]
        assert_agree(scores, np.log(run['score']))


def test_two_images(command):
    triples = [*zip(PHOTOS, [*PHOTOS[1:], PHOTOS[0]], TEXTS, strict=True)]
    rows = [dict(images=pair, sentence=text, label=True) for *pair, text in triples]
    tested = by_the_test_tool(command, CONFIGS['nlvr'], 'nlvr.pth', rows)
    printed = by_the_command(command, 'compare', 'nlvr.pth')
    returned = Predictor('nlvr.pth').compare(*zip(*triples, strict=True))
    inferred = mm.NLVRInferencer(CONFIGS['nlvr'].stem, 'nlvr.pth')(triples)
    assert_agree(
        [row['pred_score'][1] for row in tested],
        [row['score'] for row in printed],
        [found.score for found in returned],
        [row['pred_scores'][1] for row in inferred],
    )
    assert [row['answer'] for row in printed] == [row['pred_label'] == [1] for row in tested]


def test_captions(command):
    tested = by_the_test_tool(command, CONFIGS['captioner'], 'captioner.pth', ROWS)
    printed = by_the_command(command, 'caption', 'captioner.pth')
    returned = Predictor('captioner.pth').caption('photos')
    inferred = mm.ImageCaptionInferencer(CONFIGS['captioner'].stem, 'captioner.pth')(PHOTOS)
    captions = [row['pred_caption'] for row in tested]
    assert captions == [row['caption'] for row in printed] == [found.caption for found in returned]
    assert captions == [row['pred_caption'] for row in inferred]
    scores = np.log([row['pred_score'] for row in tested])
    assert_agree(scores, np.log([r['score'] for r in printed]), np.log([f.score for f in returned]))


@pytest.mark.slow
def test_matching(command):
    printed = [
        json.loads(command(f'search retrieval.pth {photo} "{text}" --json')[0][0])['score']
        for photo, text in zip(PHOTOS, TEXTS, strict=True)
    ]
    assert_agree(printed, by_onnx_runtime(command, 'retrieval.pth')['score'])
