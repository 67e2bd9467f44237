"""Trains a classifier under a stock `Runner`, and writes to observed.json what did the work.

Usage: observe_run.py BACKBONE [MODULE], where MODULE goes into the config's `custom_imports`.
"""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import torch
from yapf.yapflib import yapf_api

BACKBONES = {
    'stock': dict(type='MobileNetV2', widen_factor=0.125, out_indices=(0,)),
    'ours': dict(
        type='VLCBackbone', arch=dict(width=8, depth=1, heads=1, mlp_width=8), img_size=32
    ),
}
backbone, *custom_imports = sys.argv[1:]
observed = dict(reformatted=0, fork_handlers=[], renamed=[])
formatted = set()


def format_code(text, **options):
    observed['reformatted'] += text in formatted
    formatted.add(text)
    return text, False


def init_process_group(backend, stock=torch.distributed.init_process_group):
    """Note where the ranks would meet, and open no port there."""
    observed['port'] = os.environ['MASTER_PORT']
    stock(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


def register_at_fork(stock=os.register_at_fork, **handlers):
    modules = [getattr(handler, '__module__', None) or '' for handler in handlers.values()]
    observed['fork_handlers'] += [module for module in modules if module.startswith('vlc_mm')]
    stock(**handlers)


def note_rename(event, arguments):
    if event == 'os.rename' and Path(arguments[1]).parent.name == 'run':
        observed['renamed'].append(Path(arguments[1]).name)


yapf_api.FormatCode = format_code
torch.distributed.init_process_group = init_process_group
os.register_at_fork = register_at_fork
subprocess.getoutput = lambda command: '127.0.0.1'  # MMEngine's call to scontrol.
sys.addaudithook(note_rename)
os.environ.update(SLURM_JOB_ID='7', SLURM_PROCID='0', SLURM_LOCALID='0', SLURM_NTASKS='1')
os.environ.update(SLURM_NODELIST='localhost', MASTER_ADDR='127.0.0.1', TORCH_HOME='torch_home')

# As in another package's tool, these are imported before the config names vlc_mm.
from mmengine import Config  # noqa: E402
from mmengine.model import MMDistributedDataParallel  # noqa: E402
from mmengine.runner import Runner, checkpoint, load_checkpoint  # noqa: E402
from mmpretrain.utils import dependency  # noqa: E402

if not custom_imports:  # The least that stock code needs on a CPU with current packages.
    dependency.WITH_MULTIMODAL = False
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
    torch.cuda.set_device = lambda device: None
    stock_init = MMDistributedDataParallel.__init__
    MMDistributedDataParallel.__init__ = lambda self, device_ids, **kw: stock_init(self, **kw)

settings = dict(
    custom_imports=dict(imports=custom_imports),
    default_scope='mmpretrain',
    work_dir='run',
    launcher='slurm',
    env_cfg=dict(dist_cfg=dict(backend='gloo')),
    find_unused_parameters=True,
    randomness=dict(seed=0),
    model=dict(
        type='ImageClassifier',
        backbone=BACKBONES[backbone],
        neck=dict(type='GlobalAveragePooling') if backbone == 'stock' else None,
        head=dict(type='LinearClsHead', num_classes=2, in_channels=8),
    ),
    train_dataloader=dict(
        batch_size=2,
        sampler=dict(type='DefaultSampler'),
        collate_fn=dict(type='default_collate'),
        dataset=dict(
            type='CustomDataset',
            data_root='images',
            pipeline=[dict(type='LoadImageFromFile'), dict(type='PackInputs')],
        ),
    ),
    optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
    train_cfg=dict(by_epoch=False, max_iters=2),
    default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)),
)
Path('config.py').write_text('\n'.join(f'{key} = {value!r}' for key, value in settings.items()))
config = Config.fromfile('config.py')
runner = Runner.from_cfg(config)
model = runner.train().module
observed['files'] = sorted(file.name for file in Path('run').iterdir() if file.is_file())
observed['weight_sum'] = sum(weight.sum().item() for weight in model.parameters())
observed['schemes'] = {k: v.__name__ for k, v in checkpoint.CheckpointLoader._schemes.items()}

server = HTTPServer(('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory='run'))
threading.Thread(target=server.serve_forever, daemon=True).start()


def observe_load(name, load):
    """Note the loader that MMEngine logs, or the error."""
    messages = []
    checkpoint.print_log = lambda message, *args, **kwargs: messages.append(message)
    try:
        load()
        observed[name] = next(m.split()[3] for m in messages if m.startswith('Loads checkpoint'))
    except FileNotFoundError:
        observed[name] = 'not found'


def load_by_init_cfg():
    start = dict(type='Pretrained', checkpoint='run/iter_2.pth')
    runner.build_model({**config.model, 'init_cfg': start}).init_weights()


from mmpretrain import get_model  # noqa: E402

url = f'http://127.0.0.1:{server.server_port}/iter_2.pth'
observe_load('resume', lambda: runner.resume('run/iter_1.pth'))
observe_load('url', lambda: runner.load_checkpoint(url))
observe_load('folder', lambda: load_checkpoint(model, 'run'))
observe_load('get_model', lambda: get_model(config, 'run/iter_2.pth'))
observe_load('init_cfg', load_by_init_cfg)
observed['cache'] = os.listdir('torch_home/hub/checkpoints')
Path('observed.json').write_text(json.dumps(observed))
