default_scope = 'mmpretrain'
custom_imports = dict(imports=['vlc_mm.registry'], allow_failed_imports=False)

# Every interval counts optimiser updates.
default_hooks = dict(
    timer=dict(type='ThroughputHook'),
    logger=dict(type='LoggerHook', interval=10, log_metric_by_epoch=False),
    param_scheduler=dict(type='ParamSchedulerHook'),
    checkpoint=dict(
        type='SafeCheckpointHook',
        by_epoch=False,
        interval=1000,
        max_keep_ckpts=3,
        greater_keys=[
            *('acc', 'iou', 'f1', 'auc', 'ap50', 'recall', 'consistency', 'score'),
            *('CIDEr', 'Bleu', 'ROUGE'),
        ],
    ),
    sampler_seed=dict(type='DistSamplerSeedHook'),
)
# MMEngine's own pattern would also average a validation loss with the validations before it.
log_processor = dict(
    by_epoch=False, mean_pattern=r'^(loss|acc_|reward_|bad_endings|time|data_time|grad_norm)'
)
log_level = 'INFO'
vis_backends = [dict(type='LocalVisBackend')]
visualizer = dict(type='UniversalVisualizer', vis_backends=vis_backends)

env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl'),  # gloo is used where there is no GPU.
)
randomness = dict(seed=0, diff_rank_seed=True)

load_from = None
resume = False
