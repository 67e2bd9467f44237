"""`make test-gpu` runs these on a GPU. Those that can also run on the CPU, to test the tests."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from tests.runs import NO_VALIDATION, SGD, weights, write_config
from tests.support import ROOT, sample, small_model
from vlc_mm import Predictor
from vlc_mm.apis import load_config, train
from vlc_mm.engine.accumulation import accumulate_gradients
from vlc_mm.engine.compiling import compile_blocks
from vlc_mm.ops import decode_boxes, decode_masks

NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason='no GPU')]
GPU = pytest.param('cuda', marks=NEEDS_A_GPU)
anywhere = pytest.mark.parametrize('device', ['cpu', GPU])
on_a_gpu = pytest.mark.parametrize('device', [GPU])
TEXTS = ['a red cat', 'the blue dogs playing on the left mat', 'cats', 'a dog on a mat']


def batch(seed, count=4):
    random = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (count, 3, 24, 32), generator=random, dtype=torch.uint8)
    samples = [sample(TEXTS[row], row, false_text=TEXTS[row - 1]) for row in range(count)]
    for row, each in enumerate(samples):
        each.set_metainfo({'seed': 10 * seed + row})
        each.gt_bboxes = [[0, 0, 16, 8]]
    return {
        'inputs': pixels.pin_memory() if torch.cuda.is_available() else pixels,
        'data_samples': samples,
    }


def wrapped(model, dtype, device):
    optimizer = dict(type='FusedAdamW', lr=3e-3)
    config = dict(type='MixedPrecisionOptimWrapper', dtype=dtype, optimizer=optimizer)
    wrapper = build_optim_wrapper(model, dict(config, loss_scale=dict(init_scale=256.0)))
    wrapper.device_type = device
    return wrapper


def losses(model, dtype, device):
    wrapper = wrapped(model.to(device), dtype, device)
    return [model.train_step(batch(0), wrapper)['loss'].item() for _ in range(12)]


@pytest.mark.parametrize(
    ('device', 'dtype'),
    [
        ('cpu', 'bfloat16'),
        *(pytest.param('cuda', d, marks=NEEDS_A_GPU) for d in ('bfloat16', 'float16')),
    ],
)
@pytest.mark.parametrize('task', ['VLCPretraining', 'VLCGrounding'])
def test_half_precision_trains_as_the_cpu_does_in_full(device, dtype, task):
    model = small_model(task)
    expected, found = losses(copy.deepcopy(model), 'float32', 'cpu'), losses(model, dtype, device)
    assert found != expected
    assert found == pytest.approx(expected, rel=0.05)
    assert found[-1] < 0.9 * found[0]


@pytest.mark.parametrize('device', ['meta', GPU])
@pytest.mark.parametrize(
    ('task', 'options'),
    [('VLCPretraining', {}), ('VLCPretraining', dict(shared_pass=True)), ('VLCGrounding', {})],
)
def test_a_step_never_waits_for_the_device(monkeypatch, device, task, options):
    """Reading a value from the meta device fails, as it does from a GPU in this debug mode."""
    if device == 'meta':
        monkeypatch.setattr(torch, 'autocast', lambda *_, **__: nullcontext())
    model = small_model(task, **options).to(device)
    model.data_preprocessor._device = torch.device(device)
    wrapper = wrapped(model, 'float32', 'cpu' if device == 'meta' else device)
    accumulate_gradients(model, wrapper, [(batch(0), 1.0)])
    if device == 'cuda':
        torch.cuda.set_sync_debug_mode('error')
    try:
        logs = accumulate_gradients(model, wrapper, [(batch(1), 1.0)])
    finally:
        if device == 'cuda':
            torch.cuda.set_sync_debug_mode('default')
    assert logs['loss'].device.type == device


@anywhere
@pytest.mark.skipif(torch.__version__ < '2.6', reason='older versions compile each block anew')
@pytest.mark.slow
@pytest.mark.extended
def test_compiled_blocks_share_few_graphs_and_give_the_same_gradients(device):
    from torch._dynamo.utils import counters

    model = small_model().to(device)
    compiled = copy.deepcopy(model)
    torch.compiler.reset()
    counters.clear()
    compile_blocks(compiled, **(dict(backend='aot_eager') if device == 'cpu' else {}))
    graphs = []
    for seed, count in enumerate([4, 3, 2, 4, 2, 3]):
        gradients = []
        for each in (model, compiled):
            logs = each(**each.data_preprocessor(batch(seed, count)), mode='loss')
            gradients.append(torch.autograd.grad(each.parse_losses(logs)[0], [*each.parameters()]))
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
        graphs.append(counters['stats']['unique_graphs'])
    assert 0 < graphs[2] == graphs[-1], graphs
    with torch.no_grad():
        compiled.eval().val_step(batch(0))
    assert counters['stats']['unique_graphs'] > 8
    assert not counters['graph_break']
    assert not counters['unimplemented']
    assert compiled.state_dict().keys() == model.state_dict().keys()


@anywhere
@pytest.mark.skipif(torch.__version__ < '2.6', reason='older versions compile each block anew')
@pytest.mark.slow
def test_a_compiled_run_saves_what_a_plain_one_does(device, scenes, tmp_path):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    options = dict(optim_wrapper__optimizer=SGD, model__backbone__drop_path_rate=0, **NO_VALIDATION)
    for name, how in (('plain', False), ('compiled', device == 'cuda' or dict(backend='eager'))):
        train(load_config(write_config(tmp_path / name, scenes, compile=how, **options)))
        assert bool(counters['stats']['unique_graphs']) == bool(how)
    assert not counters['graph_break']
    plain, compiled = (weights(tmp_path / name) for name in ('plain', 'compiled'))
    torch.testing.assert_close(compiled, plain, atol=1e-3, rtol=0)


@on_a_gpu
@pytest.mark.parametrize('method', ['exact', 'push'])
def test_decoding_from_the_device(device, method):
    maps = 2 * torch.rand(64, 24, 24) ** 3 - 1
    boxes = decode_boxes(maps.to(device), (384, 384), method)
    assert boxes.device.type == device
    assert torch.equal(boxes.cpu(), decode_boxes(maps, (384, 384), method))
    differing = decode_masks(maps.to(device), (96, 96)).cpu() != decode_masks(maps, (96, 96))
    assert differing.float().mean() < 1e-4


@pytest.mark.filterwarnings('ignore:This CPU')
@pytest.mark.parametrize(
    ('device', 'precision'),
    [
        *(('cpu', precision) for precision in ('bfloat16', 'int8')),
        *(pytest.param('cuda', p, marks=NEEDS_A_GPU) for p in ('float32', 'bfloat16', 'float16')),
    ],
)
def test_every_job_in_each_precision(desk, device, precision):
    if precision == 'int8' and torch.__version__ < '2.3':
        pytest.skip('this torch has no int8 on a CPU')
    jobs = dict(
        grounding=lambda model: model.ground('photos', 'the red circle'),
        vqa=lambda model: model.ask('photos', 'the red circle'),
        generation=lambda model: model.ask('photos', 'the red circle'),
        nlvr=lambda model: model.compare('photos', 'photos/1.jpg', 'a red circle'),
        retrieval=lambda model: model.search('photos', 'a red circle'),
    )
    if precision != 'int8':
        jobs['captioner'] = lambda model: model.caption('photos')
    for task, job in jobs.items():
        expected = [found.score for found in job(Predictor(f'{task}.pth', 'cpu'))]
        scores = [
            found.score for found in job(Predictor(f'{task}.pth', device, precision=precision))
        ]
        assert scores == pytest.approx(expected, abs=0.05), task
        assert scores != expected or precision == 'float32'


@pytest.mark.parametrize('native', [False, True])
def test_an_emulated_precision_is_warned_of(desk, monkeypatch, recwarn, native):
    for probe in ('_is_amx_tile_supported', '_is_avx512_bf16_supported'):
        monkeypatch.setattr(torch.cpu, probe, lambda: native, raising=False)
    Predictor('grounding.pth', 'cpu', precision='bfloat16')
    assert any('emulate bfloat16' in str(warning.message) for warning in recwarn) != native


@on_a_gpu
def test_one_rank_trains_and_resumes_over_nccl(device, scenes, tmp_path):
    config = write_config(tmp_path, scenes, optim_wrapper__dtype='auto', **NO_VALIDATION)
    launch = [sys.executable, '-m', 'torch.distributed.run', '--standalone', '--nproc_per_node=1']
    for updates in (4, 6):
        flags = [
            '--launcher',
            'pytorch',
            '--resume',
            '--cfg-options',
            f'train_cfg.max_iters={updates}',
        ]
        done = subprocess.run(
            [*launch, ROOT / 'tools/train.py', config, *flags],
            cwd=ROOT, capture_output=True, text=True, timeout=600,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr[-3000:]
    assert ', on cuda' in done.stdout
    assert 'resumed epoch: 0, iter: 4' in done.stdout
    assert (tmp_path / 'iter_6.pth').is_file()


def test_ddp_is_told_not_to_cut_compiled_blocks():
    with torch._dynamo.config.patch(optimize_ddp=True):
        compile_blocks(torch.nn.Linear(1, 1))
        assert torch._dynamo.config.optimize_ddp
        compile_blocks(small_model(), backend='eager')
        assert not torch._dynamo.config.optimize_ddp
