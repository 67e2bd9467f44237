"""Scenes for captioning, whose captions are often too generic to tell them apart."""

from pathlib import Path
from random import Random

from vlc_mm.datasets.scenes import world


def _captions(shapes: list[world.Shape], random: Random) -> list[str]:
    """Two are true of every scene, and each of three names one or more of the shapes."""
    names = [f'{shape.colour} {shape.kind}' for shape in shapes]
    named = (random.sample(names, random.randint(1, len(names))) for _ in range(3))
    return [*['a shape and a shape'] * 2, *map(' and '.join, named)]


def write_captioned_scenes(root: str | Path, counts: dict[str, int], seed: int = 0) -> None:
    """Each split gets `SPLIT.csv` and files in `images/`; 'unlabelled' gets a folder of its own."""
    for split, count in counts.items():
        random, lines = Random(f'captioned {seed} {split}'), ['image,caption']
        folder = Path(root, split if split == 'unlabelled' else 'images')
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            shapes, name = world.random_scene(random), f'{split}_{index}.png'
            world.draw(shapes, random).save(folder / name, compress_level=1)
            lines += [f'{name},{caption}' for caption in _captions(shapes, random)]
        if split != 'unlabelled':
            Path(root, f'{split}.csv').write_text('\n'.join(lines) + '\n')
