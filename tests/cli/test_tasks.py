"""Each task's shipped config, shrunk, through the commands and on its real sample."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch

import vlc_mm
from tests.datasets.corpora import jpeg, write
from tests.runs import Job
from tests.support import ARCH, ROOT, VOCABULARY, as_flags, small_model, small_vilt, write_lines
from vlc_mm.apis import load_config

pytestmark = pytest.mark.slow

SIZES = dict(ARCH, _delete_=True)
SMALL = {'model.backbone.arch': SIZES, 'model.backbone.patch_size': 8, 'image_size': 32}
AUTHORS = {'model.backbone.arch': dict(SIZES, width=64, mlp_width=256), 'image_size': 64}
AUTHORS['model.backbone.vocab_size'] = 200


def in_datasets(stages, **settings):
    return {f'{s}_dataloader.dataset.{k}': v for s in stages.split() for k, v in settings.items()}


VQA_SAMPLE = {
    **in_datasets('train', ann_file='train_questions.json', genome_file=None),
    **in_datasets('val test', ann_file='val_questions.json'),
    **in_datasets('train val test', hold_out=0, data_prefix=''),
}
FLICKR_SAMPLE = {
    **in_datasets('train', ann_file='train.csv'),
    **in_datasets('val test', ann_file='val.csv', split=None, indices=12),
}
NLVR_SAMPLE = in_datasets('train val test', ann_file='dev.json')


class Commands:
    def __init__(self, folder):
        self.folder = folder
        self.vocabulary = str(write(folder / 'vocab.txt', '\n'.join(VOCABULARY)))

    def run(self, command, name, root, *flags, status=0, **options):
        options = {'data_root': str(root), 'work_dir': str(self.folder), **options}
        config = load_config(ROOT / f'configs/vlc/{name}.py', deepcopy(options))
        for stage in ('train', 'val', 'test'):
            config.get(f'{stage}_dataloader', {}).update(num_workers=0)
        if config.model.type != 'ImageClassifier':
            config.model.tokenizer = self.vocabulary
        if 'train_cfg' in config:
            config.train_cfg.update(max_epochs=None, max_iters=2, global_batch_size=4)
        config.dump(self.folder / 'config.py')
        return Job(command, self.folder / 'config.py', *flags).ends_with(status)

    def test(self, name, root, checkpoint, **options):
        out = self.folder / 'metrics.json'
        self.run('test', name, root, checkpoint, '--out', out, '--out-item', 'metrics', **options)
        return json.loads(out.read_text())

    def train_and_test(self, name, root, start, **options):
        """Validation and the test see the same records, so they must agree."""
        log = self.run('train', name, root, *as_flags({'load_from': start}), **options)
        metrics = self.test(name, root, self.folder / 'iter_2.pth', **options)
        validated = dict(re.findall(r'(\S+): ([\d.]+)', log.rpartition('Iter(val)')[2]))
        for key in metrics.keys() - {'time', 'data_time'}:
            assert float(validated[key]) == pytest.approx(metrics[key], abs=1e-4)
        return metrics

    def saved(self, task):
        model = small_model(task, backbone=dict(vocab_size=30522, img_size=32))
        torch.save(model.state_dict(), self.folder / f'{task}.pth')
        return self.folder / f'{task}.pth'


@pytest.fixture
def commands(tmp_path):
    return Commands(tmp_path)


def test_vqa(commands, real_data):
    root, options = real_data / 'vqa-mini', {**SMALL, **VQA_SAMPLE}
    start = commands.saved('VLCPretraining')
    assert 'yes_no_accuracy' in commands.train_and_test('vlc_base_vqa', root, start, **options)
    assert len(json.loads((commands.folder / 'vqa_submission.json').read_text())) == 117
    assert vlc_mm.load_model(commands.folder / 'iter_2.pth').answers[0] == 'cat'
    log = commands.run('test', 'vlc_base_vqa', root, start, status=2, **options)
    assert 'holds VLCPretraining weights, and the config is for VLCVQA' in log
    log = commands.run('test', 'vlc_large_vqa', root, start, status=2, **AUTHORS, **VQA_SAMPLE)
    assert 'Match model.backbone.arch to the checkpoint' in log


def test_a_test_split_without_labels(commands, real_data, tmp_path):
    shutil.copy(real_data / 'vqa-mini/val_questions.json', tmp_path)
    small_vilt('QuestionAnswering', tmp_path / 'vilt')
    options = {**SMALL, **VQA_SAMPLE, 'model.backbone.vocab_size': 20}
    options.update(in_datasets('test', data_prefix=str(real_data / 'vqa-mini')))
    arguments = 'test', 'vlc_base_vqa', tmp_path, tmp_path / 'vilt'
    assert '117 of 117 samples have no label' in commands.run(*arguments, **options)
    options['test_evaluator.submission'] = None
    assert 'test_evaluator.submission=FILE' in commands.run(*arguments, status=2, **options)
    commands.run(*arguments, '--out', tmp_path / 'a.json', **options)
    assert len(json.loads((tmp_path / 'a.json').read_text())) == 117


@pytest.mark.parametrize(
    ('name', 'file', 'folder', 'sample', 'key'),
    [
        ('nlvr2', 'tiny_nlvr2', 'nlvr2-mini', NLVR_SAMPLE, 'consistency'),
        ('retrieval_flickr30k', 'tiny_retrieval', 'flickr8k-mini', FLICKR_SAMPLE, 'mean_recall'),
    ],
)
def test_from_the_authors_weights(commands, real_data, name, file, folder, sample, key):
    arguments = f'vlc_base_{name}', real_data / folder, real_data / f'authors-release/{file}.ckpt'
    assert key in commands.test(*arguments, **AUTHORS, **sample)
    assert key in commands.train_and_test(*arguments, **AUTHORS, **sample)


def test_the_authors_vqa_head_is_never_given_a_guessed_list(commands, real_data):
    start, root = real_data / 'authors-release/tiny.ckpt', real_data / 'vqa-mini'
    options = {**AUTHORS, **VQA_SAMPLE, 'load_from': str(start)}
    assert 'has no answer list' in commands.run('train', 'vlc_base_vqa', root, status=2, **options)
    options['default_hooks.answers.rebuild'] = True
    assert '11 answers cover' in commands.run('train', 'vlc_base_vqa', root, **options)


def test_the_releases_recipe(commands, real_data):
    start = real_data / 'authors-release/tiny.ckpt'
    files = dict(ann_file='annotations/captions_val2017.json', data_prefix='val2017', indices=16)
    options = {**AUTHORS, 'model.mim_head': dict(width=32, depth=2, heads=4)}
    options.update(in_datasets('val test', split=None, **files))
    for corpus in range(4):
        options.update({f'train_dataloader.dataset.datasets.{corpus}.{k}': files[k] for k in files})
    arguments = 'vlc_base_pretrain_release', real_data / 'coco-tiny', start
    assert 'wpa_loss' in commands.train_and_test(*arguments, **options)


@pytest.mark.parametrize(
    ('name', 'kind', 'folder', 'sample'),
    [
        ('vqa', 'QuestionAnswering', 'vqa-mini', VQA_SAMPLE),
        ('nlvr2', 'ImagesAndTextClassification', 'nlvr2-mini', NLVR_SAMPLE),
        ('retrieval_flickr30k', 'ImageAndTextRetrieval', 'flickr8k-mini', FLICKR_SAMPLE),
    ],
)
def test_from_vilt(commands, real_data, tmp_path, name, kind, folder, sample):
    small_vilt(kind, tmp_path / 'vilt')
    options = {**SMALL, **sample, 'model.backbone.vocab_size': 20, 'image_size': 96}
    arguments = f'vilt_b32_{name}', real_data / folder, tmp_path / 'vilt'
    assert commands.train_and_test(*arguments, **options).keys() & {'accuracy', 'mean_recall'}


def test_aokvqa(commands, real_data):
    options = {**SMALL, **in_datasets('train test', ann_file='aokvqa_v1p0_val.json')}
    options['model.decoder'] = dict(arch=SIZES, pretrained=None, max_length=5)
    arguments = 'vlc_base_aokvqa', real_data / 'aokvqa-mini', commands.saved('VLCPretraining')
    assert {'choice_accuracy', 'direct_accuracy'} <= {
        *commands.train_and_test(*arguments, **options)
    }
    written = json.loads((commands.folder / 'aokvqa_submission.json').read_text())
    assert written['3echacwmLBUByWpjh85Mfv'].keys() == {'multiple_choice', 'direct_answer'}


def test_kilogram(commands, real_data):
    arguments = 'vlc_base_kilogram', real_data / 'kilogram-mini'
    games = in_datasets('test', indices=[row for row in range(4000) if row % 1000 < 50])
    metrics = commands.test(*arguments, real_data / 'authors-release/tiny.ckpt', **AUTHORS, **games)
    assert len([name for name in metrics if name.endswith('_accuracy')]) == 4
    assert 'nothing to train' in commands.run('train', *arguments, status=2)


def test_winoground(commands, tmp_path):
    for name in 'ab':
        write(tmp_path / f'images/{name}.png', jpeg(ord(name)))
    # The second example swaps the captions, so of the two at most one can be right.
    texts = [('red cat', 'blue dog'), ('blue dog', 'red cat')]
    rows = [dict(caption_0=a, caption_1=b, image_0='a', image_1='b') for a, b in texts]
    write_lines(tmp_path / 'examples.jsonl', rows)
    pretrained, tuned = commands.saved('VLCPretraining'), commands.saved('VLCGrounding')
    for name, good, bad in (('', tuned, pretrained), ('_itm', pretrained, tuned)):
        arguments = f'vlc_base_winoground{name}', tmp_path
        assert commands.test(*arguments, good, **SMALL)['group_score'] in (0, 0.5)
        assert 'and the config is for' in commands.run('test', *arguments, bad, status=2, **SMALL)


def test_imagenet(commands, tmp_path):
    for split in ('train', 'val'):
        for index in range(4):
            write(tmp_path / f'{split}/n{index}/{index}.jpg', jpeg(index))
        write(tmp_path / f'meta/{split}.txt', ''.join(f'n{n}/{n}.jpg {n}\n' for n in range(4)))
    options, start = {**SMALL, 'model.head.in_channels': 32}, commands.saved('VLCPretraining')
    assert 'accuracy/top5' in commands.train_and_test(
        'vlc_base_imagenet', tmp_path, start, **options
    )
    log = commands.run('test', 'vlc_base_imagenet', tmp_path, start, status=2, **options)
    assert 'has no head.fc.weight that fits, so it would be tested untrained' in log
