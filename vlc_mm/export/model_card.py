"""Writes a checkpoint's summary as a Hugging Face model card."""

import re
import shlex
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from vlc_mm import __version__
from vlc_mm.checkpoints.origins import UNKNOWN
from vlc_mm.export.summary import format_facts
from vlc_mm.models import TaskSpec

# Hugging Face's names of the tasks, by subcommand.
_PIPELINE_TAGS = {
    'ground': 'zero-shot-object-detection',
    'ask': 'visual-question-answering',
    'caption': 'image-to-text',
}
_EXAMPLE_TEXTS = {
    'ground': 'the dog on the left',
    'ask': 'What is on the table?',
    'compare': 'Both images show a dog.',
}


def _escape(text: str) -> str:
    """Keep a user's text, such as a file's name, from being read as Markdown or HTML."""
    one_line = ''.join(char if char.isprintable() else ' ' for char in text)
    # An underscore inside a word is no markup.
    return re.sub(r'[\\`*\[\]<>|#&~$!]|(?<![^\W_])_|_(?![^\W_])', r'\\\g<0>', one_line)


def _find_restrictions(summary: dict[str, Any]) -> list[dict]:
    starts = summary['starting_weights'] or ()
    return [origin for origin in starts if '-nc-' in origin['licence']]


def _build_front_matter(name: str, summary: dict[str, Any], spec: TaskSpec | None) -> str:
    pipeline_tag = _PIPELINE_TAGS.get(spec.command) if spec else None
    dataset = ' and '.join(summary['validation_data'] or ()) or UNKNOWN
    results = [
        EvalResult(
            task_type=pipeline_tag or 'other',
            task_name=summary['task'],
            dataset_type='custom',
            dataset_name=dataset,
            dataset_split='validation',
            metric_type=metric,
            metric_value=value,
        )
        for metric, value in (summary['scores'] or {}).items()
    ]
    restricted = _find_restrictions(summary)
    data = ModelCardData(
        library_name='vlc_mm',
        license=restricted[0]['licence'] if restricted else UNKNOWN,
        pipeline_tag=pipeline_tag,
        base_model=[o['name'] for o in summary['starting_weights'] or () if o['on_hub']] or None,
        model_name=name if results else None,
        eval_results=results or None,
    )
    return data.to_yaml()


def _write_licence(summary: dict[str, Any]) -> str:
    if restricted := _find_restrictions(summary):
        names = ', '.join(f'{origin["name"]} ({origin["licence"]})' for origin in restricted)
        return f'**For non-commercial use only**, because it derives from {_escape(names)}.'
    return (
        'The author has not stated one. The licences of the starting weights, listed above, and '
        'those of the training data apply.'
    )


def _write_usage(name: str, spec: TaskSpec | None) -> str:
    if spec is None:
        return f'```python\nimport vlc_mm\n\nmodel = vlc_mm.load_model({name!r})\n```'
    images = ['left.jpg', 'right.jpg'] if spec.num_images == 2 else ['photo.jpg']
    images = ['photos'] if spec.command == 'search' else images
    texts = [_EXAMPLE_TEXTS.get(spec.command, 'a dog on a sofa')] if spec.needs_text else []
    path = f'./{name}' if name.startswith('-') else name
    command = shlex.join(['vlc-mm', spec.command, path, *images, *texts])
    arguments = [repr(value) for value in (*images, *texts)]
    if spec.command == 'predict' and spec.num_images == 2:
        arguments.append(f'right={arguments.pop(1)}')
    call = f'vlc_mm.Predictor({name!r}).{spec.command}({", ".join(arguments)})'
    return f'```bash\n{command}\n```\n\n```python\nimport vlc_mm\n\nprint({call})\n```'


def write_card(name: str, summary: dict[str, Any], spec: TaskSpec | None) -> str:
    """Return the text of a README.md.

    Args:
        name: The name of the model's folder.
        summary: The result of `summarise`.
        spec: How the model predicts, or None if it only encodes.
    """
    name = ''.join(char if char.isprintable() else ' ' for char in name)
    facts = format_facts(summary).items()
    rows = [f'| {label} | {"<br>".join(map(_escape, lines))} |' for label, lines in facts]
    sections = [
        f'---\n{_build_front_matter(name, summary, spec)}\n---',
        f'# {_escape(name)}',
        '\n'.join(['| | |', '|---|---|', *rows]),
        '## Use',
        f'This folder was written by vlc_mm {__version__}. With that package, it needs no other '
        'file and no network.\nGive its path or, once it is uploaded, its Hugging Face name.',
        _write_usage(name, spec),
        '## Licence',
        _write_licence(summary),
    ]
    return '\n\n'.join(sections) + '\n'
