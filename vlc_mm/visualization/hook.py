"""Serves `--show-dir` and `--show`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from PIL import Image

from vlc_mm.visualization.grounding import draw_groundings


@HOOKS.register_module()
class GroundingVisualizationHook(Hook):
    """Draws every `interval`th sample of a test, to `out_dir` or else to the visualiser."""

    def __init__(
        self,
        enable: bool = False,
        interval: int = 1,
        out_dir: str | None = None,
        show: bool = False,
        wait_time: float = 2.0,
    ) -> None:
        self.enable = enable
        self.interval = interval
        self.out_dir = out_dir
        self.show = show
        self.wait_time = wait_time

    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Sequence | None = None,
    ) -> None:
        for sample in outputs if self.enable and outputs else ():
            if sample.sample_idx % self.interval:
                continue
            picture = draw_groundings([sample.cpu().numpy().to_dict()])
            name = f'{sample.sample_idx:06d}_{Path(sample.img_path).stem}'
            if self.show:
                runner.visualizer.show(picture, name, self.wait_time)
            if self.out_dir:
                Path(self.out_dir).mkdir(parents=True, exist_ok=True)
                Image.fromarray(picture).save(Path(self.out_dir, f'{name}.png'))
            elif not self.show:
                runner.visualizer.add_image(name, picture, sample.sample_idx)
