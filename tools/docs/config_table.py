"""Rewrite the tables in configs/README.md from the first sentence of each config's comment."""

import re
from pathlib import Path

_CONFIGS = Path(__file__).resolve().parents[2] / 'configs'
_README = _CONFIGS / 'README.md'
_MARKER = '<!-- `python tools/docs/config_table.py` writes the rest of this file. -->\n'
_SIZES = 'vlc/vlc_(base|large)_'
# The title of each table, with a pattern for the paths of its configs. The first match wins.
_TABLES = {
    'Your own data': r'vlc/(vlc_siglip_|vlc_small_|\w+_(grounding_fast|from_mae|custom)\.)',
    'Tiny models on synthetic scenes': 'vlc/vlc_tiny_',
    'Pretraining': f'{_SIZES}pretrain(?!_4m_)',
    'Grounding benchmarks': f'{_SIZES}grounding(?!.*_from_)',
    'Other benchmarks': f'{_SIZES}(?!pretrain|grounding)',
    'Ablations': _SIZES,
    'ViLT checkpoints': 'vlc/vilt_',
    'Captioning': 'self_retrieval/',
}


def _read_description(config: Path) -> str:
    comment = re.match(r'(# .*\n)*', config.read_text(encoding='utf-8'))
    text = ' '.join(line[2:] for line in comment[0].splitlines()) if comment else ''
    if not (sentence := re.match(r'.+?\.(?= |$)', text)):
        raise SystemExit(f'{config} has no description. Start it with a one-sentence comment.')
    return sentence[0]


def write_readme() -> str:
    """Return the text of configs/README.md, with its tables brought up to date."""
    rows: dict[str, list[str]] = {title: [] for title in _TABLES}
    for config in sorted(_CONFIGS.glob('[!_]*/*.py')):
        path = config.relative_to(_CONFIGS).as_posix()
        title = next((title for title, pattern in _TABLES.items() if re.match(pattern, path)), None)
        if title is None:
            raise SystemExit(f'{config} fits no table. Add a pattern to _TABLES in {__file__}.')
        rows[title].append(f'| [`{config.name}`]({path}) | {_read_description(config)} |\n')
    introduction = _README.read_text(encoding='utf-8').partition(_MARKER)[0]
    tables = (
        f'\n## {title}\n\n| Config | What it does |\n|---|---|\n{"".join(rows[title])}'
        for title in _TABLES
    )
    return introduction + _MARKER + ''.join(tables)


if __name__ == '__main__':
    _README.write_text(write_readme(), encoding='utf-8')
