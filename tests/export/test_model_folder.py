"""`vlc-mm convert RUN FOLDER`, its model card, and `vlc-mm info`."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from mmpretrain.registry import DATASETS
from safetensors.torch import load_file

import vlc_mm
from tests.runs import logged
from tests.shelf import CONFIGS
from tests.support import ROOT, from_hub, small_model, small_siglip
from vlc_mm import apis
from vlc_mm.checkpoints import metadata, origins
from vlc_mm.export.summary import describe


def train(config, scenes, folder, resume=None, **options):
    settings = {
        'data_root': str(scenes),
        'work_dir': str(folder),
        'load_from': None,
        'train_cfg': dict(max_iters=4, max_epochs=None, global_batch_size=4, val_interval=2),
        'default_hooks.checkpoint.interval': 1,
        'default_hooks.checkpoint.max_keep_ckpts': 9,
        **{key.replace('__', '.'): value for key, value in options.items()},
    }
    apis.train(apis.load_config(config, settings), resume)
    return folder


def small_mae(folder):
    import transformers

    sizes = dict(hidden_size=64, num_hidden_layers=4, num_attention_heads=2, intermediate_size=128)
    config = transformers.ViTMAEConfig(image_size=48, patch_size=8, **sizes)
    transformers.ViTMAEModel(config).save_pretrained(folder)
    return folder


def read_table(card):
    """The card's table as a Markdown parser sees it: the plain text of each row."""
    tokens = MarkdownIt().enable('table').parse(ModelCard.load(card).text)
    cells = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == 'td_open']
    for child in (child for cell in cells for child in cell.children):
        assert child.type == 'text' or child.content == '<br>'
    lines = [[c.content for c in cell.children if c.type == 'text'] for cell in cells]
    return {label: values for [label], values in zip(lines[::2], lines[1::2], strict=True)}


def snapshot(folder):
    return {file: file.is_file() and file.read_bytes() for file in Path(folder).rglob('*')}


@pytest.fixture(scope='module')
def chain(scenes, tmp_path_factory):
    """Published weights, pretraining that was resumed, then grounding that keeps its best."""
    root = tmp_path_factory.mktemp('chain')
    mae = dict(_delete_=True, type='Pretrained', checkpoint=str(small_mae(root / 'my copy')))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(origins, '_recognise', lambda c: c.is_foreign and 'facebook/vit-mae-base')
        train(
            CONFIGS['pretrain'], scenes, root / 'pre', model__init_cfg=mae, train_cfg__max_iters=1
        )
    shutil.rmtree(root / 'my copy')
    train(CONFIGS['pretrain'], scenes, root / 'pre', 'auto', train_cfg__max_iters=2)
    # The lowest score is kept, so that the best checkpoint is not the last.
    best = dict(save_best='mask_miou', rule='less', prefer_best=True)
    best = {f'default_hooks__checkpoint__{key}': value for key, value in best.items()}
    train(CONFIGS['grounding'], scenes, root / 'run', load_from=str(root / 'pre'), **best)
    shutil.rmtree(root / 'pre')
    return root / 'run'


@pytest.mark.slow
def test_the_card_says_what_the_run_was(chain, scenes, tmp_path, command):
    folder = tmp_path / 'my model'
    command(f'convert {chain} "{folder}"')
    assert sorted(os.listdir(folder)) == ['README.md', 'model.safetensors']
    card = ModelCard.load(folder / 'README.md')
    assert (card.data.license, card.data.base_model) == ('cc-by-nc-4.0', ['facebook/vit-mae-base'])
    assert 'non-commercial' in card.text

    validations = [row for row in logged(chain) if 'mask_miou' in row]
    best = min(validations, key=lambda row: row['mask_miou'])
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores == pytest.approx({k: v for k, v in best.items() if k.startswith(('box', 'mask'))})
    table = read_table(folder / 'README.md')
    assert table['Training'] == [f'{best["step"]} updates of 4 samples']
    config = apis.load_config(CONFIGS['grounding'], {'data_root': str(scenes)})
    size = len(DATASETS.build(config.val_dataloader.dataset))
    assert 'refcoco_val' in table['Validation data'][0]
    assert table['Validation data'][1] == f'{size} samples'
    parameters = sum(weight.numel() for weight in vlc_mm.load_model(folder).parameters())
    assert table['Parameters'] == [f'{parameters:,}']
    mae, pretrained = table['Starting weights']
    assert re.fullmatch('facebook/vit-mae-base .* cc-by-nc-4.0', mae)
    assert re.fullmatch(
        r'iter_2.pth \(VLCPretraining, .* captions_train.json .* unknown', pretrained
    )
    for file in folder.iterdir():
        assert str(chain.parents[1]).encode() not in file.read_bytes()

    [best_file] = chain.glob('best_*.pth')
    command(f'convert {chain} {tmp_path}/one.safetensors')
    sources = (chain, shutil.copy(best_file, tmp_path), folder, tmp_path / 'one.safetensors')
    for source in sources:
        printed, _ = command(f'info "{source}"')
        assert [line[19:] for line in printed] == [line for row in table.values() for line in row]
        [line], _ = command(f'info "{source}" --json')
        assert json.loads(line)['scores'] == scores


@pytest.mark.slow
def test_a_checkpoint_has_its_own_scores_or_none(chain, tmp_path):
    by_step = {row['step']: row['mask_miou'] for row in logged(chain) if 'mask_miou' in row}
    assert by_step[2] != by_step[4]
    found = [describe(chain / f'iter_{step}.pth')['scores'] for step in (1, 2, 3, 4)]
    assert [scores.get('mask_miou') for scores in found] == [None, by_step[2], None, by_step[4]]
    assert describe(shutil.copy(chain / 'iter_3.pth', tmp_path))['scores'] == {}


@pytest.mark.slow
def test_a_handed_over_licence_passes_to_the_next_model(chain, scenes, tmp_path, command):
    command(f'convert {chain} {tmp_path}/theirs')
    card = tmp_path / 'theirs/README.md'
    card.write_text(card.read_text().replace('license: cc-by-nc-4.0', 'license: cc-by-nc-sa-4.0'))
    start = dict(load_from=str(card.parent), train_cfg__max_iters=1)
    starts = describe(train(CONFIGS['grounding'], scenes, tmp_path / 'run', **start))
    licences = {origin['name']: origin['licence'] for origin in starts['starting_weights']}
    assert list(licences) == ['facebook/vit-mae-base', 'iter_2.pth', 'theirs']
    assert list(licences.values()) == ['cc-by-nc-4.0', 'unknown', 'cc-by-nc-sa-4.0']


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, 'HF_HUB_OFFLINE', True)
    monkeypatch.setattr(constants, 'HF_HUB_CACHE', str(tmp_path / 'hub'))


@pytest.mark.slow
@pytest.mark.parametrize('task', CONFIGS)
def test_every_task_runs_as_its_card_says(desk, offline, command, scenes, task, capsys):
    for name in ('photo', 'left', 'right'):
        shutil.copy('photos/1.jpg', f'{name}.jpg')
    command(f'convert {task}.pth shared')
    card = Path('shared/README.md').read_text()
    assert str(scenes).encode() not in Path('shared/model.safetensors').read_bytes()
    line = re.search('```bash\nvlc-mm (.*)', card)[1]
    expected, _ = command(line.replace('shared', f'{task}.pth'))
    assert command(line)[0] == expected
    exec(re.search('```python\n(.*?)```', card, re.S)[1], {})
    assert capsys.readouterr().out

    repository = desk / 'hub/models--someone--shared'  # As `hf download` leaves it.
    shutil.copytree('shared', repository / 'snapshots' / ('a' * 40))
    (repository / 'refs').mkdir()
    (repository / 'refs/main').write_text('a' * 40)
    assert command(line.replace('shared', 'someone/shared'))[0] == expected


@pytest.mark.slow
def test_the_siglip_recipe_needs_nothing_else(desk, scenes, offline, command):
    small_siglip(Path('siglip'))
    Path('siglip/README.md').write_text('---\nlicense: mit\n---\n')
    Path('data').mkdir()
    row = dict(image=str(desk / 'photos/1.jpg'), text='the red circle', bbox=[2, 2, 30, 30])
    for split in ('train', 'val'):
        Path(f'data/{split}.jsonl').write_text(json.dumps(row))
    options = {f'{stage}_dataloader__num_workers': 0 for stage in ('train', 'val')}
    options.update(model__init_cfg__checkpoint='siglip', image_size=32, train_cfg__max_iters=1)
    train(ROOT / 'configs/vlc/vlc_siglip_grounding.py', 'data', 'run', **options)
    expected, _ = command('ground run photos/1.jpg "the red circle" --json')
    command('convert run shared')
    for folder in ('run', 'siglip', 'data'):
        shutil.rmtree(folder)
    assert command('ground shared photos/1.jpg "the red circle" --json')[0] == expected
    assert read_table(Path('shared/README.md'))['Starting weights'] == [
        'siglip (SigLIP), licence: mit'
    ]
    assert ModelCard.load('shared/README.md').data.license == 'unknown'


def test_converted_mae_weights_open(tmp_path, command):
    mae, images = small_mae(tmp_path / 'mae'), torch.randn(1, 3, 48, 48)
    expected = vlc_mm.load_model(mae).encode(images).patches
    for target in (tmp_path / 'folder', tmp_path / 'file.safetensors'):
        command(f'convert {mae} {target}')
        torch.testing.assert_close(vlc_mm.load_model(target).encode(images).patches, expected)
        assert describe(target)['starting_weights'] == describe(mae)['starting_weights']


def test_a_name_stays_text(desk, command):
    hostile = '--- <b>*a*|[b](c) `d` _e_ &amp;: {{ f }} #g'
    content = torch.load('grounding.pth')
    dataset = dict(type='GroundingDataset', ann_file=f'/home/me/{hostile}\n---\nlicense: mit')
    content['meta']['cfg'] += f'\nval_dataloader = {dict(dataset=dict(dataset, pipeline=[]))}'
    content['meta']['cfg'] += "\nload_from = 'https://me:secret@example.com/a/b.pth?token=secret'"
    torch.save(content, 'odd.pth')
    command(f'convert odd.pth {shlex.quote("./" + hostile)}')
    card = Path(hostile, 'README.md')
    assert read_table(card)['Validation data'] == [f'{hostile} --- license: mit (GroundingDataset)']
    assert read_table(card)['Starting weights'] == ['b.pth, licence: unknown']
    assert ModelCard.load(card).data.license == 'unknown'
    title = MarkdownIt().parse(ModelCard.load(card).text)[1]
    assert [child.content for child in title.children] == [hostile]
    assert not re.search(b'/home/me|secret', Path(hostile, 'model.safetensors').read_bytes())


def test_only_an_untouched_folder_is_replaced(desk, command):
    command('convert grounding.pth shared')
    for name in ('edited', 'added'):
        shutil.copytree('shared', name)
    Path('edited/README.md').write_text(Path('shared/README.md').read_text() + 'My notes.')
    Path('added/notes.txt').touch()
    os.symlink('shared', 'link')
    before = snapshot(desk)
    refusals = {
        'vqa.pth shared': 'replace it with --force',
        'vqa.pth edited --force': 'never replaced',
        'vqa.pth added --force': 'never replaced',
        'vqa.pth photos --force': 'never replaced',
        'vqa.pth photos/1.jpg --force': 'not a folder',
        'shared link --force': 'also an input',
        'shared/model.safetensors shared --force': 'also an input',
        'shared shared/model.safetensors --force': 'also an input',
        'vqa.pth . --force': 'also an input',
        'vqa.pth model.onnx': 'Name a folder',
        'vqa.pth new --to mmpretrain': 'a .pth file',
    }
    for arguments, message in refusals.items():
        assert message in command(f'convert {arguments}', 2)[1][-1]
    assert snapshot(desk) == before
    command('convert vqa.pth link --force')
    assert describe('shared')['kind'] == 'VLCVQA' and snapshot(desk).keys() == before.keys()


@pytest.mark.parametrize('failing', ['fsync', 'rename'])
def test_a_failed_write_leaves_the_earlier_folder(desk, command, monkeypatch, failing):
    def fail(*arguments, rename=Path.rename):
        if failing == 'rename' and arguments[0].suffix != '.partial':
            return rename(*arguments)
        raise OSError(28, 'No space left on device')

    command('convert grounding.pth shared')
    before = snapshot(desk)
    monkeypatch.setattr(os if failing == 'fsync' else Path, failing, fail)
    for target in ('shared --force', 'new'):
        assert 'No space left' in command(f'convert vqa.pth {target}', 2)[1][-1]
    assert snapshot(desk) == before


def test_a_folder_that_could_not_predict_is_refused(tmp_path, command):
    torch.save(small_model('VLCVQA', vqa_head=dict(num_answers=3)).state_dict(), tmp_path / 'a.pth')
    assert '--answers' in command(f'convert {tmp_path}/a.pth {tmp_path}/new', 2)[1][-1]
    assert os.listdir(tmp_path) == ['a.pth']


def test_a_newer_record_stops_info_but_not_prediction(desk, command):
    command('convert grounding.pth new.safetensors')
    state = load_file('new.safetensors')
    fields = metadata.unpack(state[metadata.KEY])
    assert fields['format_version'] == 1  # So that releases without the record still open the file.
    fields['training']['format_version'] = 2
    torch.save({**state, metadata.KEY: metadata.pack(**fields)}, 'newer.pth')
    assert 'Upgrade vlc_mm' in command('info newer.pth', 2)[1][-1]
    command('ground newer.pth photos/1.jpg circle')


@pytest.mark.slow
def test_published_weights_are_known_under_any_name(tmp_path):
    licences = {
        'facebook/vit-mae-base': 'cc-by-nc-4.0',
        'google/siglip-base-patch16-224': 'apache-2.0',
    }
    for name, licence in licences.items():
        folder = tmp_path / name[0]
        folder.mkdir()
        for file in ('model.safetensors', 'config.json', *['tokenizer.json'] * ('siglip' in name)):
            os.symlink(from_hub(name, file), folder / file)
        summary = describe(folder)
        assert [(o['name'], o['licence']) for o in summary['starting_weights']] == [(name, licence)]
        assert (
            summary['image_size'] == [224, 224] and '12 blocks of width 768' in summary['backbone']
        )

    (small_mae(tmp_path / 'other') / 'README.md').write_text('---\nlicense: apache-2.0\n---\n')
    assert describe(tmp_path / 'other')['starting_weights'][0]['licence'] == 'unknown'
