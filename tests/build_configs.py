"""Builds each config that it is given, having imported nothing of vlc_mm before the first."""

import sys
from pathlib import Path


def build(file):
    from mmengine import Config

    config = Config.fromfile(file)  # Its `custom_imports` must register all that it names.
    assert config.custom_imports.imports == ['vlc_mm.registry']

    import torch
    from mmengine.dataset import Compose
    from mmengine.evaluator import Evaluator
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import init_default_scope
    from mmpretrain import registry

    from vlc_mm.training.configs import DATALOADER_KEYS, nested_dicts
    from vlc_mm.training.settings import find_problems

    assert find_problems(config) == []
    init_default_scope(config.default_scope)
    # MMPretrain's ResNet reads a tensor as it is built.
    with torch.device('cpu' if config.model.get('image_encoder') else 'meta'):
        model = registry.MODELS.build(config.model)
    for encoder in (part for part in model.modules() if hasattr(part, 'image_stem')):
        assert encoder.grid == (config.image_size // encoder.patch_size,) * 2
    for part in nested_dicts([config.get(name) for name in DATALOADER_KEYS]):
        if 'pipeline' in part:
            assert Compose(part['pipeline']).transforms
            assert len(registry.DATASETS.build({**part, 'lazy_init': True}).pipeline.transforms) > 1
    for stage in ('train', 'val', 'test'):
        assert registry.LOOPS.get(config.get(f'{stage}_cfg', {}).get('type', 'TestLoop'))
        Evaluator(config.get(f'{stage}_evaluator', []))
    for hook in config.default_hooks.values():
        registry.HOOKS.build(hook)
    if 'optim_wrapper' in config:
        wrapper = build_optim_wrapper(model, config.optim_wrapper)
        groups = wrapper.optimizer.param_groups
        trained = {p for p in model.parameters() if p.requires_grad}
        assert trained <= {p for group in groups for p in group['params']}
        assert len(groups) <= 2 * (24 + 2)
        registry.PARAM_SCHEDULERS.build({**config.param_scheduler, 'optimizer': wrapper, 'end': 9})
    print('built', Path(file).stem, flush=True)


if __name__ == '__main__':
    for file in sys.argv[1:]:
        build(file)
