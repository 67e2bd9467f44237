"""MMPretrain's hub and inferencers, against what the test command writes."""

import copy
import json
from pathlib import Path

import mmpretrain as mm
import numpy as np
import pytest
import torch
from mmengine import Config
from mmpretrain.apis import ModelHub
from PIL import Image

from tests.composition.examples import execute, tiny_config, tiny_model
from tests.shelf import write_with_threshold
from tests.support import ARCH, ROOT, as_flags, python, small_vilt, write_lines
from vlc_mm import InputError, Predictor
from vlc_mm.apis import load_config
from vlc_mm.cli import main

pytestmark = pytest.mark.slow

PHOTOS = ['a.jpg', 'b.jpg', 'c.jpg']
TEXTS = ['the red shape', 'the circle', 'a small blue shape left']
QUESTIONS = [dict(image=p, question=t, answer='red') for p, t in zip(PHOTOS, TEXTS, strict=True)]
PAIRS = [*zip(PHOTOS, ['b.jpg', 'a.jpg', 'b.jpg'], TEXTS, strict=True)]
STATEMENTS = [dict(images=pair, sentence=text, label=True) for *pair, text in PAIRS]
EXPRESSIONS = [dict(image=p, text=t, bbox=[1, 1, 9, 9]) for p, t in zip(PHOTOS, TEXTS, strict=True)]
AS_SMALL_VILT = {
    'model.backbone': dict(arch=dict(ARCH, _delete_=True), img_size=32, patch_size=8, vocab_size=20)
}


def by_the_test_command(config, checkpoint, rows, kind=None, **options):
    """Its predictions for `rows`, one sample at a time."""
    config = load_config(config, options)
    data = config.test_dataloader.dataset
    file = write_lines(Path('rows.jsonl').absolute(), rows)
    dataset = dict(type=kind or data.type, ann_file=file, pipeline=data.pipeline, test_mode=True)
    config.test_dataloader.update(batch_size=1, num_workers=0)
    config.test_dataloader.dataset, config.test_evaluator = dataset, []
    config.dump('tested.py')
    assert main(['test', 'tested.py', checkpoint, '--out', 'out.json']) == 0
    return json.loads(Path('out.json').read_text())


def assert_same(samples, expected, *fields):
    assert len({str(row[fields[0]]) for row in expected}) > 1, 'The inputs make no difference.'
    for sample, row in zip(samples, expected, strict=True):
        for field in fields:
            if isinstance(row[field], str):
                assert sample.get(field) == row[field]
            else:
                np.testing.assert_allclose(sample.get(field), row[field], rtol=1e-4, atol=1e-5)


def drawn():
    return {file.name: Image.open(file).size for file in Path('drawn').iterdir()}


def test_the_page(project):
    names = execute('list_models')
    assert 'vlc_base_grounding_refcoco' in names['names']
    assert drawn() == {'a.png': (96, 56), 'b.png': (50, 83)}
    boxes = by_the_test_command(
        tiny_config('grounding'), 'grounding.pth', EXPRESSIONS[:2], 'GroundingDataset'
    )
    assert_same(names['boxes'], boxes, 'pred_bboxes')
    assert names['answers'][0]['pred_answer'].startswith('answer')
    assert names['verdicts'][0]['pred_scores'].sum() == pytest.approx(1)
    assert names['caption']['pred_caption'].startswith('word')


@pytest.mark.extended
def test_a_fresh_process_reads_the_index_late_and_once():
    python(
        '-c',
        'import sys, mmpretrain, vlc_mm\n'
        'assert not mmpretrain.apis.ModelHub._models_dict\n'
        'names = mmpretrain.list_models()\n'
        'assert {"vlc_base_vqa", "resnet50_8xb32_in1k"} <= set(names)\n'
        'assert "vlc_mm.registry" not in sys.modules\n'
        'model = mmpretrain.get_model("vlc_tiny_nlvr_scenes")\n'
        'assert type(model).__name__ == "VLCNLVR" and mmpretrain.list_models() == names',
    )


def test_an_index_that_is_registered_already_is_left_alone():
    names = mm.list_models()
    assert mm.list_models() == names


def test_each_inferencer_lists_the_configs_that_it_can_run():
    inferencers = {
        'VLCGrounding': mm.VisualGroundingInferencer,
        'VLCVQA': mm.VisualQuestionAnsweringInferencer,
        'VLCAnswerGeneration': mm.VisualQuestionAnsweringInferencer,
        'VLCNLVR': mm.NLVRInferencer,
        'ImageClassifier': mm.ImageClassificationInferencer,
        'mle': mm.ImageCaptionInferencer,
        'reinforce': mm.ImageCaptionInferencer,
    }
    listed = {each: each.list_models() for each in inferencers.values()}
    for file in ROOT.glob('configs/[!_]*/*.py'):
        entry = ModelHub.get(file.stem)
        model = entry.config.model
        fitting = inferencers.get(model.get('stage', model.type))
        if 'winoground' in file.stem:  # It scores a grounding model, with a pipeline for matching.
            fitting = None
        assert {each for each in listed if file.stem in listed[each]} == {fitting} - {None}, file
        assert all(result.metrics is None for result in entry.results or ())
        # MMPretrain's tools ask for persistent workers, which torch refuses where there are none.
        for stage in ('train', 'val', 'test'):
            if loader := entry.config.get(f'{stage}_dataloader'):
                assert loader.get('num_workers') or not loader.get('persistent_workers', True), file


@pytest.mark.parametrize('given', [str, Config.fromfile], ids=['path', 'config'])
def test_grounding(project, given):
    config = tiny_config('grounding')
    expected = by_the_test_command(config, 'grounding.pth', EXPRESSIONS, 'GroundingDataset')
    inferencer = mm.VisualGroundingInferencer(given(config), pretrained='grounding.pth')
    assert_same(inferencer(PHOTOS, TEXTS, True, 2), expected, 'pred_bboxes', 'pred_affinity')


def test_a_heic_photo_is_read_as_the_predictor_reads_it(project):
    photo = str(ROOT / 'tests/datasets/sideways.heic')
    inferencer = mm.VisualGroundingInferencer('vlc_tiny_grounding_scenes', 'grounding.pth')
    [result] = inferencer(photo, TEXTS[0], show_dir='drawn')
    expected = Predictor('grounding.pth').ground(photo, TEXTS[0])
    np.testing.assert_allclose(result['pred_bboxes'], [expected.box], atol=1e-3)


def test_grounding_with_a_threshold_gives_and_draws_several_boxes_or_none(project, scenes):
    write_with_threshold('many.pth', scenes, 0)
    expected = Predictor('many.pth').ground('a.jpg', TEXTS[0])
    inferencer = mm.VisualGroundingInferencer('vlc_tiny_grounding_scenes', 'many.pth')
    outlined = []
    for min_score, count in ((1, 0), (sum(expected.scores[:2]) / 2, 1), (0, len(expected.boxes))):
        inferencer.model.calibrate(min_score)
        [result] = inferencer('a.jpg', TEXTS[0], show_dir='drawn', bbox_color='magenta', resize=300)
        assert result['found'] is (count > 0)
        np.testing.assert_allclose(result['boxes'], np.array(expected.boxes)[:count], atol=1e-3)
        np.testing.assert_allclose(result['scores'], expected.scores[:count], atol=1e-4)
        np.testing.assert_allclose(result['pred_bboxes'], [expected.box], atol=1e-3)
        outlined.append(np.array(Image.open('drawn/a.png'), int))
    none, one, many = outlined
    assert 0 < (one != none).sum() < (many != none).sum()
    assert inferencer('a.jpg', TEXTS[0], True)[0].min_score == 0


@pytest.mark.parametrize('task', ['vqa', 'generation'])
def test_questions(project, task):
    expected = by_the_test_command(tiny_config(task), f'{task}.pth', QUESTIONS)
    inferencer = mm.VisualQuestionAnsweringInferencer(tiny_config(task).stem, f'{task}.pth')
    samples = inferencer(PHOTOS, TEXTS, True, 2, show_dir='drawn')
    assert_same(samples, expected, 'pred_score', 'pred_answer')
    assert len(drawn()) == 3


def test_nlvr(project):
    expected = by_the_test_command(tiny_config('nlvr'), 'nlvr.pth', STATEMENTS)
    inferencer = mm.NLVRInferencer('vlc_tiny_nlvr_scenes', 'nlvr.pth')
    assert_same(inferencer(PAIRS, True, 2), expected, 'pred_score', 'pred_label')
    one = mm.inference_model('vlc_tiny_nlvr_scenes', PAIRS[1], pretrained='nlvr.pth')
    np.testing.assert_allclose(one['pred_scores'], expected[1]['pred_score'], atol=1e-5)


def test_captions(project):
    config = ROOT / 'configs/self_retrieval/tiny_scenes_3_mle.py'
    rows = [dict(image=photo, caption='a shape') for photo in PHOTOS]
    expected = by_the_test_command(config, 'captioner.pth', rows)
    samples = mm.ImageCaptionInferencer(config.stem, 'captioner.pth')(
        PHOTOS, True, 2, show_dir='drawn'
    )
    assert_same(samples, expected, 'pred_score', 'pred_caption')
    assert len(drawn()) == 3
    with pytest.raises(InputError, match='Remove data_preprocessor'):
        mm.get_model(config.stem, data_preprocessor=dict(mean=[0, 0, 0]))


def test_classes(project):
    config = tiny_config('classification')
    training = as_flags({'test_dataloader.dataset.ann_file': 'annotations/classes_train.txt'})
    assert main(['test', str(config), 'classification.pth', '--out', 'out.json', *training]) == 0
    expected = json.loads(Path('out.json').read_text())
    inferencer = mm.ImageClassificationInferencer(config.stem, 'classification.pth')
    assert_same(inferencer([row['img_path'] for row in expected], True, 2), expected, 'pred_score')


@pytest.mark.parametrize('task', ['vqa', 'nlvr2'])
def test_vilts_images_of_unequal_sizes_share_a_batch(project, task):
    small_vilt(
        'QuestionAnswering' if task == 'vqa' else 'ImagesAndTextClassification', project / 'vilt'
    )
    config = load_config(ROOT / f'configs/vlc/vilt_b32_{task}.py', {'image_size': 64})
    config.merge_from_dict(copy.deepcopy(AS_SMALL_VILT))
    config.model.update({'vqa_head': dict(num_answers=5)} if task == 'vqa' else {})
    config.dump('vilt.py')
    if task == 'vqa':
        expected = by_the_test_command('vilt.py', 'vilt', QUESTIONS)
        samples = mm.VisualQuestionAnsweringInferencer('vilt.py', './vilt')(PHOTOS, TEXTS, True, 3)
    else:
        expected = by_the_test_command('vilt.py', 'vilt', STATEMENTS)
        samples = mm.NLVRInferencer('vilt.py', './vilt')(PAIRS, True, 3)
    assert len({shape for sample in samples for shape in sample.unpadded_shapes}) > 1
    assert_same(samples, expected, 'pred_score')


def test_a_checkpoint_of_another_task_starts_a_model_and_predicts_nothing(project):
    model = mm.get_model('vlc_tiny_grounding_scenes', 'pretrain.pth')
    stored = torch.load('pretrain.pth')['state_dict']
    assert torch.equal(model.backbone.text_embed.words, stored['backbone.text_embed.words'])
    with pytest.warns(UserWarning, match=r'trained since: pretrain\.pth holds VLCPretraining'):
        mm.VisualGroundingInferencer(model)
    with pytest.raises(InputError, match=r'pretrain\.pth holds VLCPretraining weights'):
        mm.VisualGroundingInferencer('vlc_tiny_grounding_scenes', 'pretrain.pth')
    with pytest.raises(InputError, match=r'vqa\.pth holds VLCVQA weights'):
        mm.inference_model('vlc_tiny_nlvr_scenes', PAIRS[0], pretrained='vqa.pth')


def test_a_checkpoint_of_another_size(project, scenes):
    torch.save(tiny_model('grounding', scenes, image_size=64).state_dict(), 'wide.pth')
    file = tiny_config('grounding')
    with pytest.warns(UserWarning, match=r'wide\.pth was trained at another image size'):
        as_shipped = mm.VisualGroundingInferencer(file.stem, 'wide.pth')
    as_trained = mm.VisualGroundingInferencer(load_config(file, {'image_size': 64}), 'wide.pth')
    for inferencer, size in ((as_shipped, 48), (as_trained, 64)):
        expected = by_the_test_command(
            file, 'wide.pth', EXPRESSIONS, 'GroundingDataset', image_size=size
        )
        assert_same(inferencer(PHOTOS, TEXTS, True), expected, 'pred_affinity', 'pred_bboxes')


def test_foreign_weights_name_the_setting_that_they_need(project):
    theirs = small_vilt('QuestionAnswering', project / 'vilt')
    config = load_config(
        tiny_config('vqa'), {**copy.deepcopy(AS_SMALL_VILT), 'model.vqa_head.num_answers': 5}
    )
    options = dict(backbone=dict(embedding='vilt'))
    with pytest.raises(InputError, match=r"embedding='vilt'.*model\.backbone\.embedding"):
        mm.get_model(config, './vilt')
    with pytest.raises(InputError, match=r'Set model\.pooler'):
        mm.get_model(config, './vilt', **options)
    model = mm.get_model(config, './vilt', pooler=True, **options)
    assert model.answers == [*theirs.config.id2label.values()]
    assert torch.equal(model.pooler[0].weight, theirs.vilt.pooler.dense.weight)
