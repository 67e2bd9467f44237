import socket
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import pytest
from mmengine.config import Config
from mmengine.registry import Registry
from mmpretrain.registry import MODELS

from tests.support import GROUNDING
from vlc_mm.apis import load_config
from vlc_mm.training.parameter_keys import ParameterKeysHook
from vlc_mm.training.settings import STOCK_HOOKS, check_settings, find_problems
from vlc_mm.training.signatures import inspect_arguments

SECTIONS = (
    *('model', 'model_wrapper_cfg', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr'),
    *(f'{stage}_{part}' for stage in ('train', 'val', 'test') for part in ('dataloader', 'cfg')),
    *('val_evaluator', 'test_evaluator', 'default_hooks', 'log_processor', 'visualizer'),
    *('env_cfg', 'randomness'),
)


@pytest.fixture
def nothing_is_built(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail('something was built or downloaded')

    monkeypatch.setattr(Registry, 'build', fail)
    monkeypatch.setattr(socket.socket, 'connect', fail)


def list_keys(node, path):
    """Each dict under `node` with each of its keys, and the dict's dotted key."""
    if isinstance(node, dict | list | tuple):
        for name, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
            if isinstance(node, dict):
                yield node, name, path
            yield from list_keys(child, f'{path}.{name}')


def misspell(name):
    """A doubled letter, a dropped one, and two that have changed places."""
    middle = len(name) // 2
    swapped = name[: middle - 1] + name[middle] + name[middle - 1] + name[middle + 1 :]
    typos = [name + name[-1], name[:middle] + name[middle + 1 :], swapped]
    return [typo for typo in typos if typo != name]


def is_reported(config, section, key):
    """Whether a problem names `key`. Only its own section is checked, for speed."""
    part = {name: config[name] for name in (section, 'default_scope')}
    if section in ('param_scheduler', 'auto_scale_lr'):
        part['optim_wrapper'] = config['optim_wrapper']
    return any(f'{problem.key}.'.startswith(f'{key}.') for problem in find_problems(part))


def list_accepted_typos(config, spellings=3):
    """Misspell each nested key in turn. Return the number of typos, and the unreported ones."""
    config, count, accepted = config.to_dict(), 0, []
    for section in SECTIONS:
        for node, name, path in list_keys(config.get(section), section):
            if path.endswith('custom_keys'):
                continue  # These name parameters, and have a test of their own.
            original = dict(node)
            for typo in misspell(name)[:spellings]:
                renamed = {typo if key == name else key: node[key] for key in node}  # As in a file.
                added = {**node, typo: node[name]}  # As by an option.
                if path == 'default_hooks':  # Any other hook works under any name.
                    added[typo] = dict(interval=1)
                    renamed = renamed if name in STOCK_HOOKS else added
                for version in (renamed, added):
                    node.clear()
                    node.update(version)
                    count += 1
                    if not is_reported(config, section, f'{path}.{typo}'):
                        accepted.append(f'{path}.{typo}')
                node.clear()
                node.update(original)
    return count, accepted


@pytest.mark.slow
@pytest.mark.parametrize(
    ('name', 'spellings'),
    [
        ('vlc/vlc_siglip_grounding', 3),
        ('vlc/vlc_large_pretrain_sharded', 1),
        ('vlc/vlc_tiny_classification_scenes', 1),
        ('self_retrieval/tiny_scenes_vlc_reinforce', 1),
    ],
)
def test_no_misspelt_key_is_silently_accepted(nothing_is_built, name, spellings):
    count, accepted = list_accepted_typos(load_config(f'vlc_mm::{name}.py'), spellings)
    assert accepted == []
    assert count > 200 * spellings


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('val_dataloader.dataset.split=refcoco_val', 'The key is splits'),
        ('train_dataloader.dataset.data_prefix.img=photos', 'Use img_path'),
        ('model.backbone.lora.rnak=4', 'Did you mean rank?'),
        ('auto_scale_lr.enabled=True', 'Did you mean enable?'),
        ('env_cfg.cudnn_benchmrk=True', 'Did you mean cudnn_benchmark?'),
        ('optim_wrapper.clip_grad.maxnorm=1', 'Did you mean max_norm?'),
        ('default_hooks.checkpoint.max_keep_ckpt=10', 'Did you mean max_keep_ckpts?'),
        ('default_hooks.loger=None', 'Did you mean logger?'),
        ('default_hooks.logger=False', 'None to turn the hook off'),
        ('model.backbone.with_cp=never', 'Give True or False'),
        ('model.zoom=none', 'Give a number'),
        ('model.tokenizer=a,b', 'quote a text'),
        ('model.head.type=AfinityGroundingHead', 'Did you mean AffinityGroundingHead?'),
        ('optim_wrapper.optimizer.lr=1e-3x', 'Give a number'),
        ('resume=auto', 'Give True or False'),
    ],
)
def test_a_wrong_option_is_refused_at_the_start(
    nothing_is_built, command, tmp_path, option, message
):
    _, [error] = command(f'train {GROUNDING} --work-dir {tmp_path}/run --cfg-options {option}', 2)
    assert option.partition('=')[0] in error
    assert message in error
    assert list(tmp_path.iterdir()) == []


def test_a_test_refuses_a_wrong_key_and_warns_of_the_wrong_loader(nothing_is_built, command):
    options = 'test_dataloader.dataset.split=refcoco_val val_dataloader.dataset.splits=refcoco_val'
    with pytest.warns(UserWarning, match=r'Did you mean test_dataloader\.dataset\.splits'):
        _, errors = command(f'test {GROUNDING} any.pth --cfg-options {options}', 2)
    assert 'test_dataloader.dataset.split is not' in errors[-1]


def test_a_mistake_in_an_unused_section_is_only_warned_of():
    config = load_config(GROUNDING, {'optim_wrapper.optimizer.weight_decy': 0})
    with pytest.warns(UserWarning, match='Did you mean weight_decay'):
        check_settings(config, unused=('optim_wrapper',))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'optim_wrapper.paramwise_cfg.custom_keys.head.lr_mult': 9}, 'under layer decay'),
        (
            {'optim_wrapper.constructor': 'DefaultOptimWrapperConstructor'},
            'layer_decay_rate is not',
        ),
        ({'default_hooks.chekpoint.type': 'CheckpointHook'}, 'Did you mean checkpoint'),
        ({'find_unused_parameters': True, 'model_wrapper_cfg': {}}, 'Set model_wrapper_cfg.find'),
    ],
)
def test_a_setting_with_no_effect_is_warned_of(options, message):
    with pytest.warns(UserWarning, match=message):
        check_settings(load_config('vlc_mm::vlc/vlc_base_grounding_refcoco.py', options))


@pytest.mark.parametrize('task', ['grounding', 'classification'])
def test_a_backbone_inside_mmpretrains_lora_model_is_checked(task):
    config = load_config(f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py')
    targets = [dict(type='.*qkv'), dict(type='fc1', rank=2)]
    module = config.model.backbone
    config.model.backbone = dict(type='LoRAModel', module=module, rank=4, targets=targets)
    assert find_problems(config) == []
    config.model.backbone.module.with_cpp = True
    [problem] = find_problems(config)
    assert 'Did you mean with_cp?' in problem.message


def test_custom_keys_are_compared_with_the_parameters():
    model = MODELS.build(load_config(GROUNDING).model)
    keys = {key: dict(lr_mult=2) for key in ('backbone.transformer', 'bakbone', 'head.', 'neck')}
    runner = Mock(model=model, cfg=dict(optim_wrapper=dict(paramwise_cfg=dict(custom_keys=keys))))
    ParameterKeysHook().before_train(runner)
    warned = [call.args[0] for call in runner.logger.warning.call_args_list]
    assert [message.split("'")[1] for message in warned] == ['bakbone', 'neck']


def list_arguments(target):
    arguments = inspect_arguments(target)
    return set(arguments.parameters), arguments.others


class Base:
    def __init__(self, width=1):
        pass


class Passing(Base):
    def __init__(self, depth=1, **kwargs):
        self.mode = kwargs.pop('mode', None)
        super().__init__(**{'width': 2, **kwargs})


class Swallowing(Passing):
    def __init__(self, size=1, **kwargs):
        super().__init__()


class Keeping(Base):
    def __init__(self, size=1, **options):
        self.options = options


def test_keywords_are_followed_to_where_they_go():
    assert list_arguments(Passing) == ({'depth', 'mode', 'width'}, 'refused')
    assert list_arguments(Swallowing) == ({'size'}, 'ignored')
    assert list_arguments(Keeping) == ({'size'}, 'unknown')


@pytest.mark.slow
@pytest.mark.parametrize(
    'name',
    [
        'mmpretrain::mae/mae_vit-base-p16_8xb512-amp-coslr-300e_in1k.py',
        'mmpretrain::swin_transformer/swin-tiny_16xb64_in1k.py',
        'mmpretrain::byol/byol_resnet50_16xb256-coslr-200e_in1k.py',
        'mmdet::albu_example/mask-rcnn_r50_fpn_albu-1x_coco.py',
        'mmdet::vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco.py',
        'mmdet::yolox/yolox_tiny_8xb8-300e_coco.py',
    ],
)
def test_other_packages_configs_pass(name):
    package, _, file = name.partition('::')
    folder = Path(import_module(package).__file__).with_name('.mim')
    assert find_problems(Config.fromfile(folder / 'configs' / file)) == []
