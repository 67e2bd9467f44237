import pytest
import torch
from mmpretrain.registry import HOOKS
from mmpretrain.structures import DataSample
from PIL import Image

from vlc_mm.visualization import GroundingVisualizationHook


@pytest.mark.parametrize(('enable', 'names'), [(True, ['000000_a', '000002_a']), (False, [])])
def test_samples_are_drawn_at_the_interval(tmp_path, enable, names):
    Image.new('RGB', (30, 20)).save(image := tmp_path / 'a.jpg')
    fields = dict(img_path=str(image), ori_shape=(20, 30), text='it', pred_affinity=torch.eye(2))
    outputs = [DataSample(sample_idx=index, **fields) for index in range(3)]
    options = dict(enable=enable, interval=2, out_dir=str(tmp_path / 'out'))
    hook = HOOKS.build(dict(type=GroundingVisualizationHook.__name__, **options))
    hook.after_test_iter(None, 0, outputs=outputs)
    assert sorted(path.stem for path in tmp_path.glob('out/*.png')) == names
