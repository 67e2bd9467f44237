"""What a run takes from its checkpoint: answers, pixel statistics and MIM's targets."""

import json

import pytest

import vlc_mm
from tests.runs import NO_VALIDATION, write_config
from tests.support import ARCH, PRETRAIN, ROOT, small_vilt, write_lines
from vlc_mm import InputError
from vlc_mm.apis import convert, evaluate, load_config, train

pytestmark = pytest.mark.slow

VQA, CLASSES = (ROOT / f'configs/vlc/vlc_tiny_{n}_scenes.py' for n in ('vqa', 'classification'))
AS_VILT = dict(model__backbone__arch=dict(ARCH, _delete_=True), model__backbone__vocab_size=20)
EMA = [dict(type='EMAHook')]


def configured(folder, scenes, base=VQA, hooks=(), **options):
    return load_config(write_config(folder, scenes, base, hooks, **options))


def answering(folder, scenes, answers):
    image = min(scenes.glob('train2014/*')).name
    rows = [dict(image=image, question='the shape', answers=[answer] * 5) for answer in answers]
    file = write_lines(folder / 'own.jsonl', rows)
    return {f'{stage}_dataloader__dataset__ann_file': file for stage in ('train', 'val', 'test')}


def test_own_answers_keep_their_spelling(scenes, tmp_path, capsys):
    own = answering(tmp_path, scenes, ['T-shirt', 'A', 't shirt', 'T-shirt', '-5', '5'])
    config = configured(tmp_path, scenes, **own, train_cfg__max_iters=20)
    assert train(config).model.answers == ['T-shirt', 'A', '-5']
    assert "['-5', '5'] count as one answer" in capsys.readouterr().out
    assert evaluate(config, tmp_path / 'iter_20.pth')['accuracy'] == 0.5


@pytest.mark.extended
def test_a_given_list_is_kept_and_a_rebuilt_one_grows_and_resumes(scenes, tmp_path):
    (tmp_path / 'list.json').write_text(json.dumps(['red', 'x']))
    options = dict(model__answers=str(tmp_path / 'list.json'), default_hooks__answers__rebuild=True)
    first = configured(tmp_path / 'a', scenes, **options, model__vqa_head__num_answers=2)
    assert train(first).model.answers == ['red', 'x']
    start = dict(load_from=str(tmp_path / 'a/iter_6.pth'))
    second = configured(tmp_path / 'b', scenes, **options, **start, model__vqa_head__num_answers=2)
    rebuilt = train(second).model.answers
    assert 'x' not in rebuilt and train(second, tmp_path / 'b/iter_2.pth').model.answers == rebuilt
    third = configured(tmp_path / 'c', scenes, default_hooks__answers__rebuild=True, **start)
    assert len(train(third).model.answers) == 11


def test_a_trained_head_without_a_list_forgets_its_rows(real_data):
    model = vlc_mm.load_model(real_data / 'authors-release/tiny.ckpt')
    model.replace_answers(['yes', 'no'])
    assert not model.vqa_head.layers[-1].weight[:2].any()


def test_ema_with_files_that_hold_weights_alone(scenes, tmp_path):
    small_vilt('QuestionAnswering', tmp_path / 'vilt')
    config = configured(tmp_path, scenes, VQA, EMA, **AS_VILT, load_from=str(tmp_path / 'vilt'))
    train(config)
    convert(tmp_path / 'iter_6.pth', tmp_path / 'a.safetensors')
    for name in ('iter_6.pth', 'a.safetensors'):
        evaluate(config, tmp_path / name, str(tmp_path / f'{name}.json'))
    assert len({file.read_text() for file in tmp_path.glob('*.*.json')}) == 1


def test_vilts_pixel_statistics_reach_every_model(scenes, tmp_path):
    small_vilt('MaskedLM', tmp_path / 'vilt')
    start = dict(type='Pretrained', checkpoint=str(tmp_path / 'vilt'))
    options = dict(AS_VILT, model__backbone__init_cfg=start, **NO_VALIDATION)
    train(configured(tmp_path / 'a', scenes, **options, model__tokenizer=start['checkpoint']))
    options.update(model__head__in_channels=32)
    with pytest.warns(UserWarning, match=r'data_preprocessor\.mean=\[127\.5,127\.5,127\.5\]'):
        train(configured(tmp_path / 'b', scenes, CLASSES, **options))
    # MMPretrain's configs put the preprocessor beside the model.
    config = configured(tmp_path / 'c', scenes, CLASSES, **options)
    config.data_preprocessor = dict(config.model.pop('data_preprocessor'), mean=[127.5] * 3)
    with pytest.warns(UserWarning, match=r'data_preprocessor\.std'):
        train(config)
    convert(tmp_path / 'c/iter_6.pth', tmp_path / 'c.safetensors')
    for file, task in [
        ('a/iter_6.pth', None),
        ('c.safetensors', None),
        ('c/iter_6.pth', 'VLCTask'),
    ]:
        mean = vlc_mm.load_model(tmp_path / file, task).data_preprocessor.mean
        assert mean.flatten().tolist() == [127.5] * 3
    printed = convert(tmp_path / 'vilt', tmp_path / 'vit.pth', 'mmpretrain')
    assert printed['data_preprocessor']['std'] == [127.5] * 3


def test_standardised_targets_survive_a_resume(scenes, tmp_path):
    config = configured(tmp_path, scenes, PRETRAIN, model__mim_head__norm_pix=True)
    train(config)
    del config.model.mim_head['norm_pix']
    assert train(config, tmp_path / 'iter_2.pth').model.mim_head.norm_pix
    config.model.mim_head.norm_pix = False
    with pytest.warns(UserWarning, match=r'model\.mim_head\.norm_pix=True'):
        evaluate(config, tmp_path / 'iter_6.pth')


def test_a_classifier_of_another_size_or_task(scenes, tmp_path):
    config = configured(tmp_path, scenes, CLASSES, **NO_VALIDATION)
    train(config)
    config.model.head.num_classes = 5
    with pytest.raises(InputError, match=r'iter_6\.pth has no head\.fc\.weight that fits'):
        evaluate(config, tmp_path / 'iter_6.pth')
    with pytest.raises(InputError, match='holds VLCBackbone weights'):
        train(configured(tmp_path / 'a', scenes), tmp_path / 'iter_6.pth')


def test_faults_that_would_show_late_stop_the_run_at_once(scenes, tmp_path):
    row = dict(image=min(scenes.glob('train2014/*')).name, question='the shape')
    unlabelled = write_lines(tmp_path / 'a.jsonl', [row])
    with pytest.raises(InputError, match=r'no label.*--no-validate'):
        train(configured(tmp_path, scenes, val_dataloader__dataset__ann_file=unlabelled))
    assert not [*tmp_path.glob('*.pth')]
    for place in (tmp_path, tmp_path / 'a.jsonl/out.json'):
        with pytest.raises(InputError, match=r'submission .* cannot be written'):
            train(configured(tmp_path, scenes, val_evaluator__submission=str(place)))
