import pytest
import torch
from mmpretrain.registry import MODELS
from PIL import Image

from tests.composition.examples import tiny_model
from tests.support import ROOT
from vlc_mm.apis import load_config
from vlc_mm.captioning.vocabulary import Vocabulary


@pytest.fixture(scope='session')
def material(scenes, tmp_path_factory):
    """The files that the page names: photos of unequal, non-square sizes, and checkpoints."""
    folder = tmp_path_factory.mktemp('material')
    sizes = dict(a=(96, 56), b=(50, 83), c=(70, 41))
    for (name, size), scene in zip(sizes.items(), sorted(scenes.glob('*/*.jpg')), strict=False):
        Image.open(scene).resize(size).save(folder / f'{name}.jpg')
    torch.manual_seed(0)
    for task in ('pretrain', 'grounding', 'vqa', 'nlvr', 'generation', 'classification'):
        torch.save({'state_dict': tiny_model(task, scenes).state_dict()}, folder / f'{task}.pth')
    captioner = MODELS.build(
        load_config(ROOT / 'configs/self_retrieval/tiny_scenes_3_mle.py').model
    )
    captioner.vocabulary = Vocabulary([f'word{row}' for row in range(20)])
    captioner._shared.entries['stages'] = ['retrieval_frozen', 'retrieval_whole', 'mle']
    for parameter in captioner.decoder.parameters():
        parameter.data.normal_(std=0.5)
    torch.save({'state_dict': captioner.state_dict()}, folder / 'captioner.pth')
    return folder


@pytest.fixture
def project(material, scenes, tmp_path, monkeypatch):
    """A user's folder outside the checkout, as the quick start leaves it."""
    monkeypatch.chdir(tmp_path)
    links = {file.name: file for file in material.iterdir()}
    links['work_dirs/quickstart/data'] = links['data/coco'] = scenes
    links['work_dirs/quickstart/pretrain.pth'] = material / 'pretrain.pth'
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)
    return tmp_path
