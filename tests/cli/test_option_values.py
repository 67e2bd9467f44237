from argparse import Namespace

import pytest
from mmengine.config import DictAction

from vlc_mm import InputError
from vlc_mm.cli.options import parse_cfg_options


def parse(option):
    [value] = parse_cfg_options(Namespace(cfg_options=[option])).values()
    return value


@pytest.mark.parametrize(
    'text',
    [
        *('3', '-1e-4', 'True', 'false', 'None', 'none', '', 'a=b', 'iter_{}.pth', '{}.pth'),
        *('a,b', 'a, b', 'a,', '[a]', '[]', '(1,)', '(0.9, 0.98)', '[(1,2),(3,4)]', '[[a,b],c]'),
        *("['a', 'b']", '"[1,2]"', "'word'", 'yes,no', '[None,True]', "it's,its"),
    ],
)
def test_mmengines_syntax_keeps_its_meaning(text):
    assert repr(parse(f'key={text}')) == repr(DictAction._parse_iterable(text))


@pytest.mark.parametrize(
    ('option', 'expected'),
    [
        ('data_root=my data', 'my data'),
        ('data_root=photos, 2024 (new', 'photos, 2024 (new'),
        ('train_dataloader.dataset.data_prefix=2017', '2017'),
        ('load_from=runs/lr=1,wd=2/iter_1.pth', 'runs/lr=1,wd=2/iter_1.pth'),
        ('load_from=None', None),
        ('work_dir=off', 'off'),
        ('model.backbone.with_cp=no', False),
        ('model.backbone.with_cp=On', True),
        ('ann_file=my labels.jsonl', 'my labels.jsonl'),
        ("ann_file='a,b.jsonl'", 'a,b.jsonl'),
        ("split='no'", 'no'),
        ("model.answers=[yes, ice cream, 'one, two', '2']", ['yes', 'ice cream', 'one, two', '2']),
        ("custom_hooks=[dict(type='EMAHook', a=(1, 2))]", [dict(type='EMAHook', a=(1, 2))]),
        ("custom_keys={'a.b': dict(lr_mult=0.1)}", {'a.b': dict(lr_mult=0.1)}),
    ],
)
def test_paths_texts_switches_and_dicts(option, expected):
    assert repr(parse(option)) == repr(expected)


def test_a_file_that_exists_is_not_a_list(tmp_path):
    (file := tmp_path / 'a,b.txt').touch()
    assert parse(f'model.tokenizer={file}') == str(file)


@pytest.mark.parametrize('option', ['key', '=1', 'key=[1,', 'key=dict(type=EMAHook)'])
def test_a_malformed_option_is_refused(option):
    with pytest.raises(InputError, match='--cfg-options got'):
        parse(option)
