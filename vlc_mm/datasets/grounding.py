"""The dataset for visual grounding: texts with the boxes of what they refer to."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.boxes import check_convention, clip_box
from vlc_mm.datasets.annotations.categories import choose_categories, read_label_map
from vlc_mm.datasets.annotations.coco import unite_masks
from vlc_mm.datasets.annotations.fields import Box, order_by_place
from vlc_mm.datasets.annotations.reading import load_records
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.images import image_path, read_upright_size
from vlc_mm.datasets.transforms import refuse_unsafe_geometry
from vlc_mm.errors import InputError, UnreadableImageError

_TRAINING_NEGATIVES = 2


def _merge_rows(records: Iterable[Record]) -> list[Record]:
    """Join the records that have the same image, text and split. Each box is kept once."""
    groups: dict[tuple[str, str, str], list[Record]] = {}
    for record in records:
        groups.setdefault((record.image, record.text, record.split), []).append(record)
    for first, *others in groups.values():
        if others:
            stated = [record for record in (first, *others) if record.boxes is not None]
            boxes = list(dict.fromkeys(box for record in stated for box in record.boxes or ()))
            first.segmentation = unite_masks([r.segmentation for r in stated if r.boxes])
            first.box, first.boxes = None, boxes if stated else None
            first.phrases = list(dict.fromkeys(p for r in (first, *others) for p in r.phrases))
    return [group[0] for group in groups.values()]


def _count_divided_texts(records: Iterable[Record]) -> int:
    """Count the texts that have other boxes in another record of the same image."""
    boxes: dict[tuple[str, str], Any] = {}
    keyed = (((record.image, record.text), record.boxes) for record in records)
    return len({key for key, own in keyed if boxes.setdefault(key, own) != own})


@DATASETS.register_module()
class GroundingDataset(FileDataset):
    """Texts with the boxes that they refer to, from one file in any grounding format.

    A sample has `img_path`, `text`, `split`, `height` and `width`. It also has boxes for the whole
    text, for phrases in the text, or for both. Boxes are float32 (x1, y1, x2, y2) in pixels.

    - `gt_bboxes`, of shape (K, 4), is for the whole text. K is 0 if the text refers to nothing.
    - `phrase_spans` and `phrase_bboxes` are for the phrases.
    - `segmentation`, if present, is one mask that covers all K objects.
    - `category` is set if the sample comes from a detection file (object detection annotations,
      whose category names are used as the texts). `crowd_bboxes` is also set if the image has crowd
      regions (`iscrowd`) of that category.

    **Finding the images.** Paths are relative to `data_root`/`data_prefix`. If no image is there
    and `data_prefix` is not set, other folders are tried. For an annotation file called `NAME.json`
    or `instances_NAME.json`, the search starts in the folder of that file. It continues in
    `images/`, `../images/NAME/`, `../NAME/`, `../images/` and `../`, all relative to that folder,
    and ends in the current directory. If still no image is found, the search is repeated with only
    the base name of each image path, provided that the base names are unique. The log says which
    folder was chosen.

    **Checking the boxes.** The boxes of up to 1,000 evenly spaced records are compared with their
    images:

    - If at least a tenth of the boxes are invalid (for example, they extend beyond their image),
      and another box format or unit would make nearly all boxes valid, an error tells you which
      `box_format` and `box_units` to set.
    - If there are at least ten distinct boxes, and no coordinate is above 100 although the images
      are much larger than 100 pixels, the coordinates are probably percentages. This is an error
      unless you set `box_units`.
    - If there are at least ten distinct 'xywh' boxes, and all the boxes would also be valid as
      'xyxy', you get a warning unless you set `box_format`.

    Then each box is checked. A box that extends up to 2 pixels beyond its image is clipped. A box
    that extends further, or has no area, is an error. The `coco_instances` and `odvg` formats and
    Flickr30k Entities are more lenient, because their published files contain such boxes.

    You can set `box_format`, `box_units`, `merge_rows` and `label_map` at the top level of a
    config, or with `--cfg-options`. They then apply to all of its grounding datasets.

    Args:
        ann_file: The annotation file or Hugging Face folder, relative to `data_root`.
        split: The split or splits to take from a file that has several. See `FileDataset`.
        shuffle_text: Assign the texts to samples at random. This is a control experiment that shows
            how much a model depends on the text.
        box_format: 'xywh' (top left corner and size), 'xyxy' (two corners) or 'cxcywh' (center and
            size). The default depends on the annotation format.
        box_units: 'pixels' (the default), or 'fraction' or 'percent' of the image's size.
        merge_rows: Combine the rows that have the same image and text into one sample.
        negatives: For a detection file, the number of negative samples per image. A negative sample
            has no box, and its text is a category that is absent from the image. The default is 2
            for training. With `test_mode` it is 'all', because average precision needs every
            category. The categories are drawn at random, with the image's path as the seed.
        min_area: For a detection file, leave out a category whose boxes together cover less than
            this fraction of the image. The category does not become a negative either.
        label_map: For a detection file, a mapping from each category's id or name to the text to
            use for it. Give a dict, a list indexed by id, or the path of a JSON file that contains
            either one, relative to `data_root`. This is required if the annotations have category
            ids but no names.
        **kwargs: The other arguments of `FileDataset`, such as `data_root`, `data_prefix`,
            `format`, `val_ratio`, `pipeline` and `test_mode`.
    """

    task = 'grounding'

    def __init__(
        self,
        ann_file: str = '',
        split: str | Sequence[str] | None = None,
        shuffle_text: bool = False,
        *,
        box_format: str | None = None,
        box_units: str | None = None,
        merge_rows: bool = False,
        negatives: int | str | None = None,
        min_area: float = 0,
        label_map: str | dict | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        check_convention(box_format, box_units)
        if negatives not in (None, 'all') and not (type(negatives) is int and negatives >= 0):
            raise InputError(f"negatives is {negatives!r}. Give 0 or more, or 'all'.")
        if not (isinstance(min_area, int | float) and 0 <= min_area < 1):
            raise InputError(f'min_area is {min_area!r}. Give a fraction, such as 0.02.')
        self.split, self.shuffle_text, self.merge_rows = split, shuffle_text, merge_rows
        self.box_format, self.box_units = box_format, box_units
        self.negatives, self.min_area, self.label_map = negatives, min_area, label_map
        for name, remedy in self.find_unused(vars(self)).items():
            raise InputError(f'{type(self).__name__} does not use {name}. {remedy}.')
        self._searches_images = not kwargs.get('data_prefix')
        self._checked: list[AnnotationSource] | None = None
        self._sizes: dict[str, tuple[int, int] | None] = {}
        super().__init__(ann_file, split=split, **kwargs)

    def _open_source(self, path: str | Path) -> AnnotationSource:
        source = AnnotationSource(Path(path), self.image_root, format=self.format)
        source.box_format, source.box_units = self.box_format, self.box_units
        source.searches_images = self._searches_images
        source.reads_masks = self.test_mode  # Masks are only scored.
        if isinstance(label_map := self.label_map, str | Path):
            label_map = os.path.join(self.data_root, os.path.expanduser(label_map))
        source.label_map = read_label_map(label_map or {})
        if self._checked is not None:
            source.lists_problems = True
            self._checked.append(source)
        return source

    def _read_source(self, source: AnnotationSource) -> list[Record]:
        records = load_records(source, self.task)
        if source.image_root != self.image_root:
            self.data_prefix['img_path'] = source.image_root
        self._sizes.update((path, size) for path, size in source.sizes.items() if size)
        return records

    def read_annotations(self, path: str | Path) -> list[Record]:
        """Return the records of a file, with their boxes as (x1, y1, x2, y2) in pixels."""
        records = self._read_source(source := self._open_source(path))
        self.log_notes(source.list_notes())
        return records

    def _choose_categories(self, records: list[Record], source: AnnotationSource) -> list[Record]:
        """Apply `negatives` and `min_area` to the records of a detection file."""
        negatives = self.negatives
        if negatives is None:
            negatives = 'all' if self.test_mode else _TRAINING_NEGATIVES
        count = negatives if isinstance(negatives, int) else None
        chosen = list(choose_categories(records, source, count, self.min_area, self.test_mode))
        absent = sum(not record.boxes and not record.crowds for record in chosen)
        source.note(
            f'{len(chosen) - absent:,} text(s) name a category that is in the photo, and '
            f'{absent:,} one that is not (negatives={negatives}).',
            warn=False,
        )
        return chosen

    def read_expressions(self) -> Iterable[Record]:
        """Return the expressions. Each one's `split` is the name under which it is scored."""
        if not self.ann_file:
            raise InputError(f'{type(self).__name__} has no ann_file. Set it in the config.')
        source = self._open_source(self.ann_file)
        records = self.select_split(self._read_source(source))
        expressions = [record for record in records if not record.categories]
        if self.merge_rows:
            expressions = _merge_rows(expressions)
        elif divided := _count_divided_texts(expressions):
            source.note(
                f'{divided:,} text(s) have other boxes in another row of the same image. If each '
                'refers to all of them, set merge_rows=True.',
                warn=False,
            )
        if detections := [record for record in records if record.categories]:
            expressions += self._choose_categories(detections, source)
        elif idle := [n for n in ('negatives', 'min_area', 'label_map') if getattr(self, n)]:
            source.note(f'{" and ".join(idle)}: no effect, because this is not a detection file.')
        self.log_notes(source.list_notes())
        stem = Path(self.ann_file).stem
        for expression in expressions:
            expression.split = expression.split or stem
        return expressions

    def _check_boxes(self, expression: Record) -> None:
        """Raise an `InputError` if a box lies outside its image, as far as its size is known."""
        size = expression.size
        with suppress(InputError):  # Decoding the image will say what is wrong with it.
            path = image_path(self.image_root, expression.image)
            size = size or self._find_size(path, expression)
        if size:
            for box in expression.all_boxes:
                clip_box(box, size, expression)

    def check_expressions(self) -> tuple[list[Record], list[str], str]:
        """Read the expressions as `load_data_list` would, but go on past the faulty ones.

        What was assumed and left out goes to `notes`. Images are not decoded.

        Returns:
            The usable expressions, a message for every fault, and the layout that was read.
        """
        sources: list[AnnotationSource] = []
        self._checked = sources
        usable, problems = [], []
        try:
            self.require_files()
            expressions = list(self.read_expressions())
        except InputError as error:
            expressions, problems = [], [str(error)]
        finally:
            self._checked = None
        for expression in expressions:
            try:
                self._check_boxes(expression)
                usable.append(expression)
            except InputError as error:
                problems.append(str(error))
        faulty_rows = [problem for source in sources for problem in source.problems]
        faulty_rows += [problem for source in sources for problem in source.odd_texts]
        layouts = dict.fromkeys(source.layout for source in sources)
        problems = sorted(dict.fromkeys(faulty_rows + problems), key=order_by_place)
        return usable, problems, ', '.join(layouts)

    def load_data_list(self) -> list[dict]:
        """Check the pipeline and the files, and return a sample for each expression."""
        refuse_unsafe_geometry(self.pipeline)
        self.require_files()
        samples = [self._make_sample(expression) for expression in self.read_expressions()]
        self._sizes = {}
        if not samples:
            source = self.ann_file or self.data_root
            raise InputError(f'{source} gives no expressions. Check the file and the split.')
        if not any('height' in sample for sample in samples):
            raise self.missing(f'No image can be read, from {samples[0]["img_path"]} on')
        if self.shuffle_text:
            texts = [sample['text'] for sample in samples]
            order = np.random.default_rng(0).permutation(len(samples))
            for sample, index in zip(samples, order, strict=True):
                sample.update(text=texts[index])
                if 'gt_bboxes' not in sample:
                    raise InputError(
                        f'shuffle_text needs boxes for whole texts, and {self.ann_file} has '
                        'captions with phrases alone. Remove the setting.'
                    )
                sample.pop('phrase_spans', None)
                sample.pop('phrase_bboxes', None)
        return samples

    def _find_size(self, path: str, expression: Record) -> tuple[int, int] | None:
        """Return (height, width), or None for an unreadable image, which training will skip."""
        if path not in self._sizes:
            try:
                annotated_size = expression.size if os.path.isfile(path) else None
                self._sizes[path] = annotated_size or read_upright_size(path)
            except UnreadableImageError as error:
                if self.test_mode:
                    problem = f'{expression.where}: the image {path} {error.reason}'
                    raise self.missing(problem) from error
                self._sizes[path] = None
        return self._sizes[path] and (expression.size or self._sizes[path])

    def _make_sample(self, expression: Record) -> dict:
        path = image_path(self.image_root, expression.image)
        size = self._find_size(path, expression)

        def to_array(boxes: Sequence[Box]) -> np.ndarray:
            clipped = [clip_box(box, size, expression) if size else box for box in boxes]
            return np.array(clipped, dtype=np.float32).reshape(-1, 4)

        sample: dict[str, Any] = dict(img_path=path, text=expression.text, split=expression.split)
        if size:
            sample.update(height=size[0], width=size[1])
        if expression.boxes is not None:
            sample['gt_bboxes'] = to_array(expression.boxes)
        elif expression.box:
            sample['gt_bboxes'] = to_array([expression.box])
        if expression.phrases:
            sample['phrase_spans'] = [list(span) for span, _ in expression.phrases]
            sample['phrase_bboxes'] = to_array([box for _, box in expression.phrases])
        if expression.categories:
            sample['category'] = expression.text
        if expression.crowds:
            sample['crowd_bboxes'] = to_array(expression.crowds)
        if expression.segmentation:
            sample['segmentation'] = expression.segmentation
        return sample
