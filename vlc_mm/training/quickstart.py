"""The quick start: draw scenes, pretrain, fine-tune for grounding, test."""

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
from vlc_mm.errors import InputError
from vlc_mm.training.configs import load_config
from vlc_mm.training.runs import evaluate, train
from vlc_mm.visualization import draw_groundings

_SCENES = {'train': 12_000, 'val': 200, 'testA': 500}
_GROUNDING_SCENES = {'train': 8000, 'val': 200, 'testA': 500}
_PICTURED = 6


def _write_config(name: str, label: str, root: Path, scale: float, **options: object) -> Config:
    """Save a shipped config whole, with this run's paths, so that it can be edited and run."""
    options['data_root'] = str(root / 'data')
    config = load_config(f'vlc_mm::vlc/vlc_tiny_{name}_scenes.py', options)
    config.work_dir = str(root / name)
    config.train_cfg.max_iters = max(1, round(config.train_cfg.max_iters * scale))
    config.dump(root / f'{name}.py')
    config = load_config(root / f'{name}.py')
    config.log_level = 'ERROR'
    config.custom_hooks = [dict(type='ProgressBarHook', label=label)]
    return config


def _train(config: Config, weights: Path) -> float:
    """Train, keep the weights without the optimiser's state, and return the seconds it took."""
    start = time.monotonic()
    runner = train(config)
    state = {name: tensor.cpu() for name, tensor in runner.model.state_dict().items()}
    torch.save({'meta': {'cfg': runner.cfg.pretty_text}, 'state_dict': state}, weights)
    return time.monotonic() - start


def _box_iou(prediction: dict) -> float:
    return float(box_iou(*(torch.tensor(prediction[key]) for key in ('pred_bboxes', 'gt_bboxes'))))


def quickstart(work_dir: str | Path = 'work_dirs/quickstart', scale: float = 1.0) -> dict:
    """Run it all in `work_dir`, with `scale` times the usual scenes and updates."""
    if not scale > 0:
        raise InputError(f'--scale is {scale}. Give a positive number; 1 is the full quick start.')
    root = Path(work_dir).resolve()
    counts, grounding_counts = (
        {split: max(_PICTURED, round(count * scale)) for split, count in scenes.items()}
        for scenes in (_SCENES, _GROUNDING_SCENES)
    )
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
    expressions = [(each['img_path'], each['text']) for each in predictions]
    scores['colour_only_accuracy'] = colour_only_accuracy(root / 'data', expressions)
    names = ('box_accuracy', 'colour_only_accuracy', 'mask_miou', 'itm_accuracy', 'mlm_accuracy')
    metrics = {name: scores[name] for name in names}
    (root / 'metrics.json').write_text(json.dumps(metrics, indent=2) + '\n')
    spread = predictions[:: len(predictions) // _PICTURED][:_PICTURED]
    Image.fromarray(draw_groundings(spread)).save(root / 'predictions.png')

    print(*(f'  {name:<20} {value:.3f}' for name, value in metrics.items()), sep='\n')
    print(f'Training took {seconds:.0f} s. See {root / "predictions.png"}, or try:')
    program = Path(sys.executable).with_name('vlc-mm')
    # The picture is a fair sample, and the first command that a user tries should work.
    example = max(predictions, key=_box_iou)
    asked = str(tuned), example['img_path'], example['text']
    print(shlex.join([str(program) if program.exists() else 'vlc-mm', 'ground', *asked]))
    return metrics
