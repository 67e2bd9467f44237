"""Training counts the texts that a model cannot read, and goes on."""

import pytest
from PIL import Image

from tests.runs import NO_VALIDATION, write_config
from tests.support import GROUNDING, PRETRAIN, ROOT, VOCABULARY, write_lines
from vlc_mm.apis import load_config, train
from vlc_mm.datasets import NLVRDataset, VQADataset
from vlc_mm.text import WordPieceTokenizer

TEXTS = ['the red circle', 'the red circle \ud83d', '\u200b', 'красный круг']
COUNTS = ('1 text(s) have half an emoji', '1 text(s) have no visible character')
CAPTIONER = str(ROOT / 'configs/self_retrieval/tiny_scenes_1_retrieval_frozen.py')


@pytest.mark.slow
@pytest.mark.parametrize(
    ('base', 'kind'),
    [(GROUNDING, 'GroundingDataset'), (PRETRAIN, 'ImageCaptionDataset'),
     (CAPTIONER, 'CaptioningDataset')],
    ids=['grounding', 'pretraining', 'captioning'],
)  # fmt: skip
def test_a_run_counts_each_kind(scenes, tmp_path, capfd, base, kind):
    rows = [dict(image=f'{n}.jpg', text=t, bbox=[5, 5, 20, 20]) for n, t in enumerate(TEXTS)]
    for row in rows:
        Image.new('RGB', (64, 64)).save(tmp_path / row['image'])
    options = dict(NO_VALIDATION, train_cfg__max_iters=1, train_cfg__global_batch_size=4)
    if base == CAPTIONER:
        options.update(default_hooks__captioning__rare_count=1, train_cfg__max_epochs=None)
    config = load_config(write_config(tmp_path / 'run', scenes, base, **options))
    if base == CAPTIONER:
        del config.model.backbone  # `write_config` sets its drop path.
    file, pipeline = (
        write_lines(tmp_path / 'a.jsonl', rows),
        config.train_dataloader.dataset.pipeline,
    )
    config.train_dataloader.dataset = dict(type=kind, ann_file=file, pipeline=pipeline)
    train(config)
    log = capfd.readouterr().out
    assert all(count in log for count in COUNTS)
    assert "knows no word of 1 of 4 texts, such as 'красный круг'" in log


@pytest.mark.parametrize(
    ('kind', 'key', 'row'),
    [
        (VQADataset, 'question', dict(image='a.jpg', answer='yes')),
        (NLVRDataset, 'text', dict(images=['a.jpg', 'a.jpg'], label=True)),
    ],
)
def test_other_tasks_count_them_too(tmp_path, kind, key, row):
    Image.new('RGB', (4, 4)).save(tmp_path / 'a.jpg')
    data = kind(write_lines(tmp_path / 'a.jsonl', [{**row, key: text} for text in TEXTS]))
    assert data[1][key] == 'the red circle ?'
    assert all(count in note for count, note in zip(COUNTS, data.notes, strict=True))


def test_half_an_emoji_does_not_stop_a_tokenizer_or_move_its_offsets():
    tokens = WordPieceTokenizer(VOCABULARY)(['\ud83d cat'], 8)
    assert tokens.offsets[0, 2].tolist() == [2, 5]
