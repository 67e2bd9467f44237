"""The hook behind `vlc-mm test --show-dir` and `--show` for grounding models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from PIL import Image

from vlc_mm.files import atomic_write_output, name_picture
from vlc_mm.visualization.grounding import draw_groundings


@HOOKS.register_module()
@dataclass(eq=False)
class GroundingVisualizationHook(Hook):
    """Draw the predictions of a grounding test.

    True boxes are green, predicted boxes and masks are magenta, and crowd regions are white. The
    heat map is drawn beside them. The color scale runs from the lowest to the highest value in the
    map, or from -1 to 1 if nothing is found. For a caption with several phrases, each phrase gets
    its own color.

    With neither `out_dir` nor `show`, the pictures go to the runner's visualizer.

    Args:
        enable: Whether to draw at all. `--show-dir` and `--show` turn this on.
        interval: Draw the samples whose index is a multiple of this.
        out_dir: A folder to save the pictures in, as PNG files.
        show: Whether to show each picture in a window.
        wait_time: How long the window shows each picture, in seconds.
    """

    enable: bool = False
    interval: int = 1
    out_dir: str | None = None
    show: bool = False
    wait_time: float = 2.0

    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Sequence | None = None,
    ) -> None:
        """Draw the selected samples of one batch of `outputs`."""
        for sample in outputs or ():
            if not self.enable or sample.sample_idx % self.interval != 0:
                continue
            picture = draw_groundings([sample.cpu().numpy().to_dict()])
            file_name = name_picture(f'{sample.sample_idx:06d}', sample.img_path)
            name = file_name.removesuffix('.png')
            if self.show:
                runner.visualizer.show(picture, name, self.wait_time)
            if self.out_dir:
                with atomic_write_output(Path(self.out_dir, file_name)) as file:
                    Image.fromarray(picture).save(file, 'PNG')
            elif not self.show:
                runner.visualizer.add_image(name, picture, sample.sample_idx)
