"""The examples of docs/composition.md, and what shrinks them."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from mmpretrain.registry import MODELS

from tests.manual import block
from tests.support import ROOT, jitter
from vlc_mm.apis import load_config
from vlc_mm.text import WordPieceTokenizer

PAGE = 'docs/composition.md'
TINY = {
    f'model.backbone.{key}': value
    for key, value in dict(arch='tiny', patch_size=8, vocab_size=32).items()
}


def tiny_config(task):
    return ROOT / f'configs/vlc/vlc_tiny_{task}_scenes.py'


def tiny_model(task, scenes, **options):
    """Random weights, large enough that the predictions depend on the inputs."""
    if task == 'vqa':
        options['model.answers'] = [f'answer{row}' for row in range(11)]
    model = jitter(MODELS.build(load_config(tiny_config(task), options).model))
    if task != 'classification':
        model._shared.tokenizer = WordPieceTokenizer.load(str(scenes / 'vocab.txt'))
    return model


def save(file, containing):
    Path(file).write_text(block(PAGE, 'python', containing))
    return Path(file).absolute()


def execute(containing):
    names = {}
    exec(block(PAGE, 'python', containing), names)
    return names


def shell(line, *flags, **variables):
    """Run a line of the page in a fresh process, as from an activated environment."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ['PATH']])
    done = subprocess.run(
        ['bash', '-ec', f'{line.strip()} {shlex.join(map(str, flags))}'],
        env={**os.environ, 'PATH': path, 'HF_HUB_OFFLINE': '1', **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def tools_of(package):
    return str(Path(package.__file__).with_name('.mim'))
