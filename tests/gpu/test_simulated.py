"""Every task trains, validates and predicts on a simulated GPU. See `simulated_cuda.py`."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.gpu.simulated_cuda import IS_SUPPORTED
from tests.gpu.simulated_runs import RUNS, run_all
from tests.runs import call_in_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_SUPPORTED, reason='the simulation needs torch 2.14 built for CUDA'),
]

# How often the host may wait for the device in an update, and in a validation batch of 5 samples or
# more. An update's first wait is for its logged values, and gradient clipping adds one.
WAITS = {
    'pretrain': (1, 5),
    'pretrain, late fusion': (1, 5),
    'pretrain, fast': (1, 5),
    'grounding': (1, 3),
    'grounding, several objects': (2, 4),  # MMEngine reads the norm when it clips gradients.
    'grounding, SigLIP': (2, 3),
    'vqa': (1, 1),
    'generation': (1, 6),  # It asks after each token, since most answers are far below the limit.
    'nlvr': (1, 1),
    'retrieval': (2, 7),  # The hardest negatives; then 2 for the gallery and 1 for each image.
    'classification': (3, 2),  # MMPretrain's preprocessor copies images and labels, and waits.
    'captioner, retrieval': (3, 3),  # Packing a GRU's input waits.
    'captioner, encoder': (3, 3),
    'captioner, mle': (2, 5),
    'captioner, reinforce': (5, 5),
}
# MMPretrain's own metric, and the hash of the weights that names a progress file.
NOT_COUNTED = ('mmpretrain.evaluation', 'compute_digest')


@pytest.fixture(scope='module')
def results(scenes, shelf, tmp_path_factory):
    found = call_in_process(run_all, tmp_path_factory.mktemp('simulated'), scenes, shelf)

    def get(name, fails=False):
        assert isinstance(found[name], str) == fails, found[name]
        return found[name]

    return get


@pytest.mark.parametrize('name', RUNS)
def test_a_task_trains_and_validates_with_few_waits(results, name):
    report = results(name)
    assert report['devices'] == {'cuda'}
    assert len(report['losses']) == 2 and all(map(math.isfinite, report['losses']))
    for stage, allowed in zip(('train', 'val'), WAITS[name], strict=True):
        waits = [wait for wait in report[stage] if not any(part in wait for part in NOT_COUNTED)]
        assert len(waits) <= allowed, (stage, Counter(waits))
    assert 'a copy to the host in vlc_mm.engine.loop._mean_over_ranks' in report['train']


def test_a_planted_cpu_tensor_fails_a_run(results):
    last_line = results('planted', fails=True).splitlines()[-1]
    assert 'same device: aten.add.Tensor in vlc_mm.models.tasks.vqa.loss' in last_line


@pytest.mark.parametrize('name', [name for name in RUNS if not name.startswith('captioner')])
def test_validation_is_in_the_training_precision(results, name):
    expected = 'torch.float16' if name == 'grounding' else 'torch.bfloat16'
    assert results(name)['val dtypes'] == {expected}


@pytest.mark.parametrize('name', [name for name in RUNS if name.startswith('captioner')])
def test_a_captioners_validation_is_too(results, name):
    assert 'torch.bfloat16' in results(name)['val linear dtypes']


def test_a_test_is_too_unless_it_is_told_otherwise(results):
    assert results('precision') == {
        'default': {'torch.bfloat16'},
        'fp16=False': {'torch.float32'},
        'float32': {'torch.float32'},
        'float32 and --amp': {'torch.bfloat16'},
        'retrieval': {'torch.bfloat16'},
    }


def test_predictions_are_the_cpus(results):
    scores = results('predictions')
    for task in {task for task, _ in scores}:
        assert scores[task, 'cuda'] == pytest.approx(scores[task, 'cpu'], rel=1e-3), task


def test_rounding_shapes_up_changes_no_loss_gradient_or_prediction(results):
    for name, (on_cpu, on_gpu) in results('values').items():
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-5, err_msg=name)


def test_attention_meets_few_shapes_and_aligned_masks(results):
    assert len(results('shapes')) <= 8  # For 16 lengths of text.
    shapes = results('shapes') | results('late_shapes')
    assert {keys % 8 for _, _, keys, has_mask, _ in shapes if has_mask} == {0}
    # The fused blocks see 4 patches beside a text. The shared pass's negatives fill the batch.
    assert {batch for batch, queries, keys, _, _ in shapes if queries != keys} == {4}
