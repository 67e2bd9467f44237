import pytest
import torch
from mmpretrain.models import ImageClassifier
from mmpretrain.structures import DataSample

from tests.runs import NO_VALIDATION, Job, logged, write_config
from tests.support import ARCH, ROOT, sample, small_model
from vlc_mm.engine.throughput import count_training_flops, look_up_peak_tflops


@pytest.mark.slow
@pytest.mark.extended
def test_the_log_states_the_plan_then_the_speed_in_every_backend(scenes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    kinds = ('LocalVisBackend', 'TensorboardVisBackend', 'WandbVisBackend')
    decay = dict(_delete_=True, custom_keys={'text_embed': dict(lr_mult=0.1)})
    config = write_config(
        tmp_path,
        scenes,
        train_cfg__max_iters=20,
        optim_wrapper__paramwise_cfg=decay,
        default_hooks__timer__peak_tflops=0.1,
        visualizer__vis_backends=[dict(type=kind) for kind in kinds],
        **NO_VALIDATION,
    )
    offline = dict(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', HOME=tmp_path)
    printed = Job('train', config, variables=lambda rank: offline).ends_with(0)
    assert (
        'Global batch: 8 = 1 rank(s) x 4 at once x 2 step(s), in torch.float32\n'
        'Updates: 20 (0 done), which is 2.2 passes over 72 samples\n'
        'Warm-up: 2 updates\n'
        'Learning rates at their peak: 0.0002 to 0.002\n'
    ) in printed
    assert 'eta: ' in printed
    last = logged(tmp_path)[-1]
    assert last['pairs_per_second'] == pytest.approx(8 / last['time'])
    assert 0 < last['data_time'] < last['time']
    assert last['mfu'] > 0 and last['host_memory'] > 100

    [folder] = tmp_path.glob('*/vis_data')
    board = EventAccumulator(str(folder)).Reload()
    assert board.Scalars('loss')[-1].value == pytest.approx(last['loss'])
    [run] = folder.glob('wandb/offline-run-*/run-*.wandb')
    assert repr(last['pairs_per_second']).encode() in run.read_bytes()


@pytest.mark.parametrize('with_cp', [False, True])
def test_flops_equal_a_count_by_hand(with_cp):
    model = small_model('VLCGrounding', backbone=dict(with_cp=with_cp))
    samples = [sample('red cat', gt_bboxes=torch.tensor([[0.0, 0, 9, 9]]))]
    batch = dict(inputs=torch.zeros(1, 3, 24, 32), data_samples=samples)
    width, mlp, patches, length = ARCH['width'], ARCH['mlp_width'], 12, 16

    def block(rows):
        keys_and_values = length * 2 * width**2
        return keys_and_values + rows * (2 * width**2 + 2 * length * width + 2 * width * mlp)

    products = patches * 192 * width + block(length) + block(1 + patches) + patches * width
    assert count_training_flops(model, batch) == 3 * 2 * products


@pytest.mark.parametrize(
    ('name', 'peak'),
    [
        ('NVIDIA H100 80GB HBM3', 989),
        ('NVIDIA H100 PCIe', 756),
        ('NVIDIA A100-SXM4-80GB', 312),
        ('NVIDIA A100-SXM4-40GB MIG 1g.5gb', None),
        ('NVIDIA RTX A4000', None),
    ],
)
def test_peaks_match_whole_words(name, peak):
    assert look_up_peak_tflops(name) == peak


def test_counting_flops_leaves_the_batch_for_mixup_to_mix_once():
    backbone = dict(type='VLCBackbone', arch=ARCH, img_size=16, patch_size=8)
    model = ImageClassifier(
        backbone,
        head=dict(type='LinearClsHead', num_classes=4, in_channels=ARCH['width']),
        train_cfg=dict(augments=dict(type='Mixup', alpha=1.0)),
        data_preprocessor=dict(num_classes=4),
    )
    samples = [DataSample().set_gt_label(label) for label in range(4)]
    assert count_training_flops(model, dict(inputs=torch.rand(4, 3, 16, 16), data_samples=samples))
    assert not any('gt_score' in each for each in samples)


@pytest.mark.slow
def test_ranks_whose_devices_differ_all_count_a_contrastive_loss(scenes, tmp_path):
    base = ROOT / 'configs/vlc/vlc_tiny_retrieval_scenes.py'
    options = dict(train_cfg__max_iters=1, **NO_VALIDATION)
    config = write_config(tmp_path, scenes, base, [dict(type='KnowPeakOnOneRank')], **options)
    Job('train', config, ranks=2).ends_with(0)
    assert logged(tmp_path)[-1]['mfu'] > 0
