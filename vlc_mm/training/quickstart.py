"""Implements `vlc-mm quickstart`: draw synthetic scenes, pretrain, fine-tune and test grounding."""

import json
import shlex
import sys
import time
from pathlib import Path

import torch
from mmengine.config import Config
from PIL import Image
from torchvision.ops import box_iou

from vlc_mm.datasets.scenes import colour_only_accuracy, write_scenes
from vlc_mm.datasets.scenes.language import WORDS
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output, check_output, write_output
from vlc_mm.text.tokenizer import SPECIAL_TOKENS
from vlc_mm.training.configs import load_config
from vlc_mm.training.runs import train
from vlc_mm.training.testing import evaluate
from vlc_mm.visualization import draw_groundings

_SCENES = {'train': 12_000, 'val': 200, 'testA': 500}
_GROUNDING_SCENES = {'train': 8000, 'val': 200, 'testA': 500}
_NUM_DRAWN = 6


def _scale_counts(counts: dict[str, int], scale: float) -> dict[str, int]:
    return {split: max(_NUM_DRAWN, round(count * scale)) for split, count in counts.items()}


def _check_data_folder(folder: Path) -> None:
    """Refuse a folder of real data, because the scenes' files have COCO's names."""
    check_output(folder, is_folder=True)
    vocabulary = folder / 'vocab.txt'  # The first file that `write_scenes` writes.
    words = vocabulary.read_text(errors='replace').split() if vocabulary.is_file() else []
    is_ours = bool(words) and set(words) <= {*SPECIAL_TOKENS, *WORDS}
    written = ('vocab.txt', 'train2014/*', 'refcoco/*', 'annotations/*')
    if not is_ours and any(any(folder.glob(pattern)) for pattern in written):
        raise InputError(
            f'{folder} holds data that the scenes could replace. Give another --work-dir.'
        )


def _write_config(name: str, label: str, root: Path, scale: float, **options: object) -> Config:
    """Save an editable copy of a shipped config with this run's paths, and return it loaded."""
    options['data_root'] = str(root / 'data')
    config = load_config(f'vlc_mm::vlc/vlc_tiny_{name}_scenes.py', options)
    config.work_dir = str(root / name)
    config.train_cfg.max_iters = max(1, round(config.train_cfg.max_iters * scale))
    write_output(root / f'{name}.py', config.pretty_text)
    config = load_config(root / f'{name}.py')
    config.log_level = 'ERROR'
    config.custom_hooks = [dict(type='ProgressBarHook', label=label)]
    return config


def _train(config: Config, weights: Path) -> float:
    """Train, keep the weights without the optimizer's state, and return the seconds it took."""
    start = time.monotonic()
    runner = train(config)
    state = {name: tensor.cpu() for name, tensor in runner.model.state_dict().items()}
    with atomic_write_output(weights) as file:
        torch.save({'meta': {'cfg': runner.cfg.pretty_text}, 'state_dict': state}, file)
    return time.monotonic() - start


def _compute_iou(result: dict) -> float:
    return box_iou(torch.tensor(result['pred_bboxes']), torch.tensor(result['gt_bboxes'])).item()


def quickstart(work_dir: str | Path = 'work_dirs/quickstart', scale: float = 1.0) -> dict:
    """Train and test a tiny grounding model on synthetic scenes, printing the progress.

    Args:
        work_dir: Where the data, configs, checkpoints, metrics and a picture of predictions go.
        scale: A factor on the number of scenes and of updates.

    Returns:
        The test metrics, which are also written to metrics.json.
    """
    if not scale > 0:
        raise InputError(f'--scale is {scale}. Give a positive number; 1 is the full quick start.')
    root = Path(work_dir).expanduser().resolve()
    _check_data_folder(root / 'data')
    counts = _scale_counts(_SCENES, scale)
    grounding_counts = _scale_counts(_GROUNDING_SCENES, scale)
    total = sum([*counts.values(), *grounding_counts.values()])
    print(f'Drawing {total} scenes in {root / "data"}', flush=True)
    write_scenes(root / 'data', counts, grounding_counts=grounding_counts)

    pretrained, tuned = root / 'pretrain.pth', root / 'grounding.pth'
    pretraining = _write_config('pretrain', 'Pretraining', root, scale)
    grounding = _write_config('grounding', 'Fine-tuning', root, scale, load_from=str(pretrained))
    seconds = _train(pretraining, pretrained) + _train(grounding, tuned)

    print('Testing on held-out scenes', flush=True)
    predictions_file = root / 'grounding' / 'predictions.json'
    scores = evaluate(pretraining, str(pretrained))
    scores.update(evaluate(grounding, str(tuned), str(predictions_file)))
    predictions = json.loads(predictions_file.read_text())
    expressions = [(result['img_path'], result['text']) for result in predictions]
    scores['colour_only_accuracy'] = colour_only_accuracy(root / 'data', expressions)
    names = ('box_accuracy', 'colour_only_accuracy', 'mask_miou', 'itm_accuracy', 'mlm_accuracy')
    metrics = {name: scores[name] for name in names}
    write_output(root / 'metrics.json', json.dumps(metrics, indent=2) + '\n')
    drawn = predictions[:: len(predictions) // _NUM_DRAWN][:_NUM_DRAWN]
    with atomic_write_output(root / 'predictions.png') as file:
        Image.fromarray(draw_groundings(drawn)).save(file, 'PNG')

    print(*(f'  {name:<20} {value:.3f}' for name, value in metrics.items()), sep='\n')
    print(f'Training took {seconds:.0f} s. See {root / "predictions.png"}, or try:')
    program = Path(sys.executable).with_name('vlc-mm')
    # The picture shows a fair sample. The suggested command uses the best case, so that it works.
    example = max(predictions, key=_compute_iou)
    arguments = str(tuned), example['img_path'], example['text']
    print(shlex.join([str(program) if program.exists() else 'vlc-mm', 'ground', *arguments]))
    return metrics
