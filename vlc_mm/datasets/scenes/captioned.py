"""Scenes for captioning, whose captions are often too generic to tell them apart."""

from pathlib import Path
from random import Random

from vlc_mm.datasets.scenes import world


def _make_captions(shapes: list[world.Shape], random: Random) -> list[str]:
    """Return five captions: two fit every scene, and three name one or more of the shapes."""
    names = [shape.name for shape in shapes]
    subsets = (random.sample(names, random.randint(1, len(names))) for _ in range(3))
    return ['a shape and a shape'] * 2 + [' and '.join(subset) for subset in subsets]


def write_captioned_scenes(root: str | Path, counts: dict[str, int], seed: int = 0) -> None:
    """Write a captioning data set of scenes.

    Args:
        root: Gets `SPLIT.csv` for each split, and the images in `images/`.
        counts: The number of scenes in each split. The split 'unlabelled' gets no captions, and
            its images go into a folder of that name.
        seed: Seeds every random choice.
    """
    for split, count in counts.items():
        random = Random(f'captioned {seed} {split}')
        lines = ['image,caption']
        folder = Path(root, split if split == 'unlabelled' else 'images')
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            shapes = world.make_scene(random)
            name = f'{split}_{index}.png'
            world.draw(shapes, random).save(folder / name, compress_level=1)
            lines += [f'{name},{caption}' for caption in _make_captions(shapes, random)]
        if split != 'unlabelled':
            Path(root, f'{split}.csv').write_text('\n'.join(lines) + '\n')
