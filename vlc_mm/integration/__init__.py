"""Adds vlc_mm's features to OpenMMLab, without changing how other models run.

OpenMMLab has no extension points for these features, so `vlc_mm.integration` wraps a few OpenMMLab
functions. A wrapper calls the original function, except in these cases, which the `dispatch` module
detects:

- The call comes from `vlc-mm`, a script in `tools/`, `vlc_mm.apis.train` or `vlc_mm.apis.evaluate`.
- The call comes from a `Runner` whose config names a vlc_mm component, or a subclass of one.
  Listing vlc_mm in `custom_imports` is not enough.
- `load_checkpoint`, `get_model`, an inferencer or `init_cfg` is loading a model that contains a
  vlc_mm module.

In those cases, OpenMMLab behaves differently in these ways:

- Loading also accepts folders, Hugging Face names and safetensors files, and never runs code from
  a file. The name of a cached download starts with a hash of its URL.
- Checkpoints are saved atomically.
- On Slurm, the master port is derived from the job id. A process that sees only one GPU uses
  device 0.
- Before Python 3.12, a distributed run waits 50 ms before it forks. This keeps data loader workers
  from hanging.
- MMPretrain's inferencers raise an error if the checkpoint was trained for a different task, and
  warn if it was trained at a different image size.
- If a grounding model has a threshold, each result of `VisualGroundingInferencer` also contains
  `boxes`, `scores` and `found`. `pred_bboxes` is still the single best box. To change the
  threshold, pass `min_score` to `get_model`.

Three changes apply to every run, even one that uses no vlc_mm component:

- Configs can inherit from `vlc_mm::` configs.
- MMPretrain's model list includes vlc_mm's configs.
- On a CPU, `MixedPrecisionOptimWrapper` replaces `AmpOptimWrapper`, which does not support CPUs.

MMPretrain's own tools have these limits with vlc_mm's configs:

- `get_model` and `train.py` do not infer settings from another project's weights. The error message
  names the setting to add, such as `backbone=dict(embedding='release')`.
- `train.py` loads the weights in `init_cfg` even if the config sets `load_from`.
- On a GPU, `test.py` evaluates in float32, except for retrieval.
- Inferencers read images with OpenCV, which ignores transparency.
- `vis_scheduler.py` counts each batch as one optimizer step. If the run's length is in epochs, pass
  `--dataset-size`, and set `--ngpus` to the global batch size divided by `batch_size`. With
  layer-wise learning rate decay, add
  `--cfg-options optim_wrapper.constructor=DefaultOptimWrapperConstructor`.
- `browse_dataset.py` works only with `--mode original`, and draws no texts or boxes.
- `get_flops.py` measures the encoder on an image without text, and does not count fused attention.
  It does not support captioners.
- `verify_dataset.py` and `eval_metric.py` do not work.
"""

from vlc_mm.compat.import_hooks import patch_on_import


def install_integration() -> None:
    """Schedule every patch of this package. This imports none of the packages that are patched."""
    patch_on_import('mmengine', 'vlc_mm.integration.config_scope')
    patch_on_import('mmengine.runner', 'vlc_mm.integration.runner')
    patch_on_import('mmengine.runner', 'vlc_mm.integration.vis_scheduler')
    patch_on_import('mmengine.infer', 'vlc_mm.integration.mmengine_inferencers')
    patch_on_import('mmpretrain', 'vlc_mm.integration.model_index')
    patch_on_import('mmpretrain', 'vlc_mm.integration.mmpretrain_inferencers')
