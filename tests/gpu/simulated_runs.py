"""What `test_simulated.py` runs on the simulated GPU. All of it shares one process."""

import copy
import io
import os
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from mmengine.hooks import Hook
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from tests.gpu import simulated_cuda as gpu
from tests.support import (
    ARCH,
    HEADS,
    ROOT,
    sample,
    skip_overheads,
    small_model,
    small_siglip,
    write_lines,
)
from vlc_mm import Predictor
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.datasets.scenes import write_captioned_scenes
from vlc_mm.models import VLCVQA

SCENES = 'vlc/vlc_tiny_{}_scenes.py'
LATE = {'model.backbone.fusion_depth': 1}
# Each run's config and options. A captioner's stage starts from the run before it.
RUNS = {
    'pretrain': (SCENES.format('pretrain'), {'model.shared_pass': False}),
    'pretrain, late fusion': (
        SCENES.format('pretrain'),
        {**LATE, 'model.negatives': 1, 'model.stem_contrastive_head': dict(width=8)},
    ),
    'pretrain, fast': (SCENES.format('pretrain'), {**LATE, 'model.mim_head.decode_ratio': 0.25}),
    'grounding': (SCENES.format('grounding'), {'optim_wrapper.dtype': 'float16'}),
    'grounding, several objects': (SCENES.format('grounding_multi'), LATE),
    'grounding, SigLIP': ('vlc/vlc_siglip_grounding.py', {}),
    'vqa': (SCENES.format('vqa'), {}),
    'generation': (SCENES.format('generation'), {'model.decoder.max_length': 4}),
    'nlvr': (SCENES.format('nlvr'), {}),
    'retrieval': (SCENES.format('retrieval'), {**LATE, 'model.add_similarity': True}),
    'classification': (SCENES.format('classification'), {}),
    'captioner, retrieval': ('self_retrieval/tiny_scenes_1_retrieval_frozen.py', {}),
    'captioner, encoder': ('self_retrieval/tiny_scenes_2_retrieval_whole.py', {}),
    'captioner, mle': ('self_retrieval/tiny_scenes_3_mle.py', {'model.decoding': 'beam'}),
    'captioner, reinforce': ('self_retrieval/tiny_scenes_4_reinforce.py', {}),
}
TEXTS = ['a red cat', 'the blue dogs playing on the left mat', 'cats', 'a dog on a mat', 'red mats']


@HOOKS.register_module()
class WaitRecorder(Hook):
    """Keeps the waits of the last update and the last batch, and attention's dtypes."""

    priority = 'HIGHEST'  # Before a checkpoint is saved.
    report: dict

    def before_val(self, runner):
        dtypes = self.report['val linear dtypes'] = set()
        for layer in runner.model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(lambda _, __, out: dtypes.add(str(out.dtype)))

    def _before_iter(self, runner, **_):
        gpu.waits.clear()

    def _after_iter(self, runner, mode='train', **_):
        self.report[mode] = list(gpu.waits)
        self.report[f'{mode} dtypes'] = {shape[-1] for shape in gpu.attention_shapes}

    def _before_epoch(self, runner, mode='train'):
        gpu.attention_shapes.clear()
        gpu.waits.clear()

    def _after_epoch(self, runner, mode='train'):
        self.report.setdefault(mode, list(gpu.waits))  # Retrieval has no batches.
        self.report.setdefault(f'{mode} dtypes', {shape[-1] for shape in gpu.attention_shapes})


def _write_siglip_inputs(folder, scenes):
    small_siglip(folder / 'siglip')
    photos = sorted(scenes.glob('train2014/*.jpg'))
    rows = [
        dict(image=str(p), text=t, bbox=[2, 2, 20, 9]) for p, t in zip(photos, TEXTS, strict=False)
    ]
    for split in ('train', 'val'):
        write_lines(folder / f'{split}.jsonl', rows)
    settings = {'data_root': str(folder), 'image_size': 32}
    settings['model.init_cfg.checkpoint'] = str(folder / 'siglip')
    settings['model.backbone'] = dict(fusion_width=16, heads=2, mlp_width=8, detail_layers=[2])
    return settings


def _configure(name, folder, scenes, **extra):
    file, options = RUNS[name]
    settings = {'work_dir': str(folder / name), 'custom_hooks': [dict(type='WaitRecorder')]}
    settings['train_cfg'] = dict(max_iters=2, max_epochs=None, global_batch_size=4, val_interval=2)
    settings.update({'train_dataloader.batch_size': 4, 'optim_wrapper.dtype': 'auto'})
    if name.startswith('captioner'):
        names = list(RUNS)
        previous = names[names.index(name) - 1]
        start = str(folder / previous) if previous.startswith('captioner') else None
        settings.update(data_root=str(folder / 'captioned'), load_from=start)
        settings.update({'model.reward.pool_size': 8, 'model.max_length': 5})
        settings['default_hooks.captioning.rare_count'] = 0
    elif 'SigLIP' in name:
        settings.update(_write_siglip_inputs(folder, scenes))
    else:
        settings.update(data_root=str(scenes), load_from=None)
        settings['model.backbone.arch'] = dict(ARCH, _delete_=True)
        settings.update({'model.head.in_channels': 32} if name == 'classification' else {})
    for loader in ('train', 'val', 'test'):
        settings[f'{loader}_dataloader.pin_memory'] = False  # That thread would call the driver.
        settings[f'{loader}_dataloader.num_workers'] = 0
    config = load_config(ROOT / 'configs' / file, {**settings, **options, **extra})
    config.test_dataloader = copy.deepcopy(config.val_dataloader)
    return config


def train_and_validate(name, folder, scenes):
    WaitRecorder.report = report = {}
    # The paper's pretraining is also split in two, so that its targets are counted.
    split = {'train_dataloader.batch_size': 2} if name == 'pretrain' else {}
    runner = train(_configure(name, folder, scenes, **split))
    report['devices'] = {parameter.device.type for parameter in runner.model.parameters()}
    report['losses'] = runner.message_hub.get_scalar('train/loss').data[0].tolist()
    return report


def measure_test_precision(folder, scenes):
    dtypes = {}
    for name, options in {
        'default': {},
        'fp16=False': {'test_cfg.fp16': False},
        'float32': {'optim_wrapper.dtype': 'float32'},
        'float32 and --amp': {'optim_wrapper.dtype': 'float32', 'test_cfg.fp16': True},
    }.items():
        WaitRecorder.report = report = {}
        evaluate(_configure('nlvr', folder, scenes, **options), folder / 'nlvr')
        dtypes[name] = report['test dtypes']
    WaitRecorder.report = report = {}
    config = _configure('retrieval', folder, scenes)
    config.test_dataloader.collate_fn = dict(type='default_collate')
    Runner.from_cfg(config).test()  # As MMPretrain's tools do.
    return {**dtypes, 'retrieval': report['test dtypes']}


def plant_a_cpu_tensor(folder, scenes):
    logits = VLCVQA.logits
    with mock.patch.object(VLCVQA, 'logits', lambda *args: logits(*args) + torch.zeros(1)):
        return train_and_validate('vqa', folder / 'planted', scenes)


def predict_on_both(shelf):
    """Return each job's scores on the CPU and on the GPU."""
    photos = shelf / 'photos'
    jobs = dict(
        grounding=lambda model: model.ground(photos, 'the red circle'),
        vqa=lambda model: model.ask(photos, 'the red circle'),
        generation=lambda model: model.ask(photos / '1.jpg', 'the red circle'),
        nlvr=lambda model: model.compare(photos, photos / '1.jpg', 'a red circle'),
        retrieval=lambda model: model.search(photos, 'a red circle'),
        captioner=lambda model: model.caption(photos),
    )
    scores = {}
    for task, job in jobs.items():
        for device in ('cpu', 'cuda'):
            results = job(Predictor(shelf / f'{task}.pth', device))
            results = results if isinstance(results, list) else [results]
            scores[task, device] = [result.score for result in results]
    return scores


def _make_batch(texts):
    samples = []
    for row, text in enumerate(texts):
        box = [[row, 2, 20, 9 + row]]
        fields = dict(gt_bboxes=box, phrase_bboxes=box, phrase_spans=[(0, len(text))])
        samples.append(sample(text, row, false_text=texts[row - 1], **fields))
        samples[-1].set_metainfo({'seed': row})
    pixels = torch.randint(256, (len(texts), 3, 24, 32), generator=torch.Generator().manual_seed(0))
    return dict(inputs=pixels.byte(), data_samples=samples)


def _build_models():
    narrow = dict(img_size=(24, 32), fusion_width=16, heads=2, mlp_width=8, depth=2)
    narrow.update(drop_rate=0.0, drop_path_rate=0.0)
    frozen = dict(type='FrozenViTEncoder', pretrained_words=None, image_layers=[1], **narrow)
    return {
        'shared pass': small_model(shared_pass=True),
        'late fusion': small_model(backbone=dict(fusion_depth=1, embedding='release')),
        'word-patch alignment': small_model(**HEADS, wpa_head=dict(type='VLCWPAHead')),
        'phrases and zoom': small_model('VLCGrounding', zoom=2, head=dict(learn_scale=True)),
        'frozen ViT': small_model('VLCGrounding', backbone=frozen),
    }


def _compute_everything(model):
    """Return a model's losses, gradients and predictions, as lists on the CPU."""
    losses = model(**model.data_preprocessor(_make_batch(TEXTS)), mode='loss')
    model.parse_losses(losses)[0].backward()
    values = [*losses.values(), *(p.grad for p in model.parameters() if p.grad is not None)]
    with torch.no_grad():
        for predicted in model.eval().val_step(_make_batch(TEXTS)):
            names = ('pred_bboxes', 'pred_masks', 'pred_affinity', 'pred_phrase_bboxes')
            values += [predicted.get(name) for name in names if name in predicted]
    return torch.cat([value.detach().cpu().flatten().float() for value in values]).numpy()


def compute_on_both():
    models = _build_models().items()
    pairs = {name: (copy.deepcopy(model), model.to('cuda')) for name, model in models}
    return {name: list(map(_compute_everything, pair)) for name, pair in pairs.items()}


@torch.no_grad()
def list_shapes(step=1, **options):
    """Return the shapes of attention, over batches whose longest text has 3 to 18 words."""
    model = small_model(**options).to('cuda')
    gpu.attention_shapes.clear()
    for words in range(3, 19, step):
        batch = _make_batch(['red ' * words, 'cat', 'a dog', 'blue mat'])
        for row, each in enumerate(batch['data_samples']):
            each.set_metainfo({'seed': 4 * words + row})
        model(**model.data_preprocessor(batch), mode='loss')
    return set(gpu.attention_shapes)


def run_all(folder: Path, scenes: Path, shelf: Path) -> dict:
    """Return each check's result by name. One that fails gives its traceback."""
    skip_overheads()
    torch.set_num_threads(1)
    os.chdir(folder)
    init_default_scope('mmpretrain')
    write_captioned_scenes(folder / 'captioned', dict(train=8, val=5, test=1, unlabelled=12))
    gpu.install()
    checks = {name: partial(train_and_validate, name, folder, scenes) for name in RUNS}
    checks.update(
        precision=partial(measure_test_precision, folder, scenes),
        planted=partial(plant_a_cpu_tensor, folder, scenes),
        predictions=partial(predict_on_both, shelf),
        values=compute_on_both,
        shapes=list_shapes,
        late_shapes=partial(list_shapes, 5, shared_pass=True, backbone=dict(fusion_depth=1)),
    )
    results = {}
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            with redirect_stdout(io.StringIO()):
                results[name] = check()
        except Exception:
            results[name] = traceback.format_exc()
    return results
