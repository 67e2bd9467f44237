"""Checkpoints of every task, as training writes them, and photos that are not square."""

import torch
from mmpretrain.registry import MODELS
from PIL import Image

from tests.support import ROOT, jitter
from vlc_mm.apis import load_config
from vlc_mm.captioning.vocabulary import Vocabulary

SIZES = [(96, 56), (50, 83), (70, 41), (64, 64), (33, 120)]
TASKS = ('pretrain', 'grounding', 'vqa', 'generation', 'nlvr', 'retrieval')
CONFIGS = {task: ROOT / f'configs/vlc/vlc_tiny_{task}_scenes.py' for task in TASKS}
CONFIGS['captioner'] = ROOT / 'configs/self_retrieval/tiny_scenes_3_mle.py'


def write_checkpoint(file, task, scenes, **options):
    config = load_config(CONFIGS[task], {'data_root': str(scenes), **options})
    model = MODELS.build(config.model)
    if task == 'captioner':
        model.vocabulary = Vocabulary([f'word{row}' for row in range(20)])
        model._shared.entries['stages'] = ['retrieval_frozen', 'retrieval_whole', 'mle']
        jitter(model.decoder, 0.5)
    else:
        jitter(model).tokenizer  # noqa: B018  (A checkpoint holds it once it has been read.)
    if task == 'vqa':
        model.replace_answers([f'answer{row}' for row in range(11)])
    torch.save({'meta': {'cfg': config.pretty_text}, 'state_dict': model.state_dict()}, file)
    return file


def write_with_threshold(file, scenes, min_score, knows_absence=True):
    """A grounding model whose maps have several peaks. Every call gives it the same weights."""
    torch.manual_seed(2)
    config = load_config(CONFIGS['grounding'], {'data_root': str(scenes)})
    model = MODELS.build(config.model)
    model.tokenizer  # noqa: B018
    embedding = model.backbone.patch_embed
    jitter(embedding.projection)
    embedding.positions.data += torch.randn_like(embedding.positions)
    for weight in model.backbone.transformer.blocks.parameters():
        weight.data *= 0.4  # At full strength, attention makes all patches alike.
    model.calibrate(float(min_score), knows_absence)
    torch.save({'meta': {'cfg': config.pretty_text}, 'state_dict': model.state_dict()}, file)
    return file


def fill_shelf(folder, scenes):
    (folder / 'photos').mkdir()
    originals = sorted(scenes.glob('train2014/*.jpg'))
    for number, (size, scene) in enumerate(zip(SIZES, originals, strict=False), 1):
        exif = Image.Exif()
        exif[0x0112] = 6 if number == 3 else 1  # The third was taken with the camera on its side.
        Image.open(scene).resize(size).save(folder / f'photos/{number}.jpg', exif=exif, quality=95)
    torch.manual_seed(0)
    for task in CONFIGS:
        write_checkpoint(folder / f'{task}.pth', task, scenes)
