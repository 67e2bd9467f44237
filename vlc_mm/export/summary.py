"""Describes a checkpoint, for `vlc-mm info` and for a model card."""

from os import PathLike
from typing import Any

from vlc_mm.checkpoints import Checkpoint, read_checkpoint
from vlc_mm.checkpoints.checkpoint import from_content
from vlc_mm.checkpoints.origins import Origin
from vlc_mm.checkpoints.training_record import DAMAGE_ERRORS, TrainingRecord, read_training_record
from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError

_TASKS = {
    'VLCGrounding': 'visual grounding',
    'VLCVQA': 'visual question answering',
    'VLCAnswerGeneration': 'answer generation',
    'VLCNLVR': 'reasoning about pairs of images',
    'VLCRetrieval': 'image-text retrieval',
    'VLCMatching': 'image-text matching',
    'VLCPretraining': 'vision-language pretraining',
    'VLCBackbone': 'image classification',
    'VLCTask': 'feature extraction',
    'SelfRetrievalCaptioner': 'image captioning',
}


def _describe_backbone(checkpoint: Checkpoint) -> str | None:
    model = checkpoint.metadata.get('model', {})
    if 'stages' in checkpoint.metadata:
        return str((model.get('image_encoder') or model['retriever'])['type'])
    if checkpoint.backbone_type == 'SigLIPEncoder':
        vision = checkpoint.encoder_settings.get('towers', {}).get('vision_config', {})
        depth, width = vision.get('num_hidden_layers'), vision.get('hidden_size')
    else:
        depth = checkpoint.count_blocks('backbone.transformer.blocks.')
        width = checkpoint.shape('backbone.transformer.norm.weight')[0]
    is_plain_vit = checkpoint.vision_only and not checkpoint.encoder_settings
    name = 'ViT' if is_plain_vit else checkpoint.backbone_type
    return f'{name}, {depth} blocks of width {width}'


def _find_image_size(checkpoint: Checkpoint) -> list[int] | None:
    """Return the (height, width) that the backbone was built for, if the checkpoint shows it."""
    parts = nested_dicts([checkpoint.metadata.get('model'), checkpoint.metadata.get('steps')])
    sizes = (part.get('img_size') or part.get('crop_size') or part.get('size') for part in parts)
    if size := next(filter(None, sizes), None):
        return [size, size] if isinstance(size, int) else list(size)
    if checkpoint.has('backbone.patch_embed.positions'):
        patch_size = round(
            (checkpoint.shape('backbone.patch_embed.projection.weight')[1] / 3) ** 0.5
        )
        return [
            side * patch_size for side in checkpoint.shape('backbone.patch_embed.positions')[:2]
        ]
    return None


def _count_parameters(checkpoint: Checkpoint) -> int:
    buffers = ('norm_eps', 'running_mean', 'running_var', 'feature_mean')
    weights = (value for key, value in checkpoint.state_dict.items() if not key.endswith(buffers))
    return sum(weight.numel() for weight in weights if weight.is_floating_point())


def _describe_instances(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a grounding model's threshold and whether it knows absence; None for other models."""
    stored = checkpoint.metadata.get('instances') or {}
    if not stored and checkpoint.metadata.get('task') != 'VLCGrounding':
        return {'min_score': None, 'knows_absence': None}
    min_score = checkpoint.metadata.get('model', {}).get('min_score')  # The config's own wins.
    min_score = stored.get('min_score') if min_score is None else min_score
    return {
        'min_score': None if min_score is None else float(min_score),
        'knows_absence': bool(stored.get('knows_absence')),
    }


def summarise(checkpoint: Checkpoint, record: TrainingRecord) -> dict[str, Any]:
    """Return the facts about a checkpoint as JSON data, with None for those that are not known."""
    fields = checkpoint.metadata
    task = fields.get('task')
    return {
        'task': _TASKS.get(str(task), task),
        'kind': checkpoint.kind,
        'backbone': _describe_backbone(checkpoint),
        'parameters': _count_parameters(checkpoint),
        'image_size': _find_image_size(checkpoint),
        'num_answers': len(fields.get('answers') or ()) or None,
        'stages': fields.get('stages'),
        **_describe_instances(checkpoint),
        **{key: record.get(key) for key in TrainingRecord.__annotations__},
    }


def describe(source: str | PathLike) -> dict[str, Any]:
    """Return the `summarise` of anything that `load_model` takes. No model is built."""
    content = read_checkpoint(str(source), lazily=True)
    checkpoint = from_content(content)
    try:
        return summarise(checkpoint, read_training_record(content, checkpoint))
    except DAMAGE_ERRORS as error:
        raise InputError(f'{source} has damaged metadata ({error!r}). Copy it again.') from error


def _count(number: int, noun: str) -> str:
    return f'{number:,} {noun}{"" if number == 1 else "s"}'


def _format_data(names: list[str] | None, samples: int | None) -> list[str]:
    return [*(names or ()), *([_count(samples, 'sample')] if samples else ())]


def _format_origin(origin: Origin) -> str:
    data = f'trained on {" and ".join(origin["data"])}' if origin['data'] else None
    details = ', '.join(filter(None, [origin['kind'], data]))
    return f'{origin["name"]}{f" ({details})" if details else ""}, licence: {origin["licence"]}'


def _format_training(summary: dict[str, Any]) -> list[str]:
    lines = []
    if updates := summary['updates']:
        batch = f' of {_count(summary["batch_size"], "sample")}' if summary['batch_size'] else ''
        lines.append(_count(updates, 'update') + batch)
    if summary['stages']:
        lines.append(f'stages: {", ".join(summary["stages"])}')
    if summary['lora'] is not None:
        settings = ', '.join(f'{key}={value}' for key, value in summary['lora'].items())
        lines.append(f'LoRA ({settings or "default settings"})')
    if summary['ema']:
        lines.append('the weights are a moving average (EMA)')
    return lines


def _format_instances(summary: dict[str, Any]) -> list[str]:
    if summary['knows_absence'] is None:
        return []
    boxes = 'always one box, with no threshold'
    if summary['min_score'] is not None:
        boxes = f'every box that scores at least {summary["min_score"]:.3g}'
    trained = 'trained' if summary['knows_absence'] else 'not trained'
    return [boxes, f'{trained} to detect absent objects']


def format_facts(summary: dict[str, Any]) -> dict[str, list[str]]:
    """Put a summary into words: the lines of plain text under each label that has any."""
    starts = summary['starting_weights']
    no_start = 'unknown' if starts is None else 'none (random initialisation)'
    scores = [f'{name}: {value:.4g}' for name, value in (summary['scores'] or {}).items()]
    parameters = summary['parameters']
    size = f'{parameters / 1e6:,.1f} million' if parameters >= 1e6 else f'{parameters:,}'
    facts = {
        'Task': [f'{summary["task"] or "unknown"} ({summary["kind"]})'],
        'Backbone': [summary['backbone']],
        'Parameters': [size],
        'Image size': ['{} x {}'.format(*summary['image_size'])] if summary['image_size'] else [],
        'Answers': [f'{summary["num_answers"]:,}'] if summary['num_answers'] else [],
        'Objects': _format_instances(summary),
        'Training': _format_training(summary),
        'Training data': _format_data(summary['training_data'], summary['training_samples']),
        'Validation data': _format_data(summary['validation_data'], summary['validation_samples']),
        'Validation scores': scores or ['none are recorded for these weights'],
        'Starting weights': [_format_origin(origin) for origin in starts or ()] or [no_start],
    }
    return {label: lines for label, lines in facts.items() if lines}
