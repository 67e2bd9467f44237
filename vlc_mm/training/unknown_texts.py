"""Counts the texts in which a model knows no word, and finds a config's tokenizer to do that."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.captioning.vocabulary import UNKNOWN_ID, Vocabulary, split_caption
from vlc_mm.checkpoints import load_checkpoint
from vlc_mm.datasets.retrieval import ByImageDataset
from vlc_mm.engine.wrappers import iter_leaf_datasets, unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.models import VLCTask
from vlc_mm.text.odd_texts import find_unknown_texts
from vlc_mm.training.config_defaults import find_starting_checkpoint, get_configured_class

_MAX_SAMPLES = 20_000


def _find_on_disk(source: str) -> str | None:
    """Return a path as it is, or the folder in which a Hugging Face name's tokenizer is cached."""
    if Path(source).expanduser().exists():
        return source
    for name in ('tokenizer.json', 'vocab.txt'):
        with suppress(ValueError):  # It is not a valid name either.
            if isinstance(file := try_to_load_from_cache(source, name), str):
                return str(Path(file).parent)
    return None


def find_tokenizer(config: Config) -> Any:
    """Return the tokenizer that a config's model will have, or None if it is not on this disk."""
    model = config.get('model') or {}
    cls = getattr(get_configured_class(model.get('backbone')), 'tokenizer_class', None)
    if cls is None:
        return None
    checkpoint = str(find_starting_checkpoint(config) or '')
    with suppress(InputError, TypeError):  # Training explains a checkpoint that does not fit.
        is_local = checkpoint and Path(checkpoint).expanduser().exists()
        if is_local and (settings := load_checkpoint(checkpoint).metadata.get('tokenizer')):
            return cls(**settings)
        sources = filter(None, [checkpoint, model.get('tokenizer')])
        for source in filter(None, map(_find_on_disk, sources)):
            with suppress(InputError):
                return cls.load(source)
    return None


def _iter_texts(dataset: BaseDataset, indices: range, field: str) -> Iterator[tuple[Any, str]]:
    """Yield `(image, text)` for each text of the samples."""
    for index in indices:
        record = dataset.get_data_info(index)
        if not isinstance(record.get(field), str):
            return
        texts = dataset.get_texts(index) if isinstance(dataset, ByImageDataset) else [record[field]]
        yield from ((record.get('img_path'), text) for text in texts)


def _find_unknown(model: Any, texts: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
    if isinstance(model, VLCTask):
        with suppress(InputError):  # A model that needs its tokenizer will say so.
            return list(find_unknown_texts(model.tokenizer, texts))
    elif isinstance(vocabulary := getattr(model, 'vocabulary', None), Vocabulary):
        encoded = (set(vocabulary.encode(split_caption(text))) for _, text in texts)
        return [pair for pair, ids in zip(texts, encoded, strict=True) if ids == {UNKNOWN_ID}]
    return []


class UnknownTextsHook(Hook):
    """Warns of the training texts in which the model knows no word, before the first update."""

    priority = 'LOW'  # After a captioner has built its vocabulary.

    def before_train(self, runner: Runner) -> None:
        """Count them on rank 0. Of a large data set, only evenly spaced samples are read."""
        model = unwrap_model(runner.model)
        for dataset in iter_leaf_datasets(runner.train_dataloader.dataset):
            if not is_main_process() or not isinstance(dataset, BaseDataset):
                continue
            indices = range(0, len(dataset), len(dataset) // _MAX_SAMPLES + 1)
            texts = list(_iter_texts(dataset, indices, getattr(model, 'text_field', 'text')))
            if texts and (unknown := _find_unknown(model, texts)):
                image, text = unknown[0]
                sampled = ' sampled' if indices.step > 1 else ''
                runner.logger.warning(
                    f'{dataset.ann_file}: the model knows no word of {len(unknown):,} of '
                    f'{len(texts):,}{sampled} texts, such as {text[:80]!r} for {image}. Translate '
                    'them, or use a model for their language.'
                )
