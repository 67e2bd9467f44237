"""Holds the results, and keeps report.json and report.md up to date with them."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_report_parts.plan import BASELINES, Row

MFU_GOAL = 0.45
_COLUMNS = ('Row', 'Pairs a second', 'MFU', 'Peak memory, GB', 'Times as fast as')


def _replace_file(path: Path, text: str) -> None:
    """Write a file atomically, so that a kill leaves the earlier version whole."""
    partial = path.with_name(f'.{path.name}.partial')
    partial.write_text(text)
    partial.replace(path)


def _format_row(name: str, row: dict[str, Any]) -> str:
    if row['status'] == 'measured':
        cells = [
            f'{row["pairs_per_second"]:,.1f}',
            f'{row["mfu"]:.1%}' if row['mfu'] else '',
            f'{row["peak_bytes"] / 1e9:.2f}' if row['peak_bytes'] else '',
            ', '.join(f'{other} {ratio:.2f}' for other, ratio in row.get('ratios', {}).items()),
        ]
    else:
        reason = row.get('reason', '').replace('|', '/')[:100]
        cells = [': '.join(filter(None, [row['status'], reason])), '', '', '']
    return f'| {name} | {" | ".join(cells)} |'


def _format_fact(name: str, fact: Any) -> str:
    if isinstance(fact, list):
        fact = ', '.join(fact) or 'none'
    return f'- {name}: {fact}'


def _format_tests(name: str, result: dict[str, Any]) -> str:
    counts = Counter(result.get('outcomes', {}).values())
    details = ', '.join(f'{count} {outcome}' for outcome, count in counts.items())
    return f'- {name}: {result["status"]}' + (f' ({details})' if details else '')


class Report:
    """The results so far. Every change is saved at once.

    Args:
        folder: Where to save them.
        on_gpu: False for a rehearsal on the CPU.
        rows: The planned rows.
        tests: The names of the planned runs of tests.
    """

    def __init__(self, folder: Path, on_gpu: bool, rows: Sequence[Row], tests: list[str]) -> None:
        self._folder = folder
        self._on_gpu = on_gpu
        self.machine: dict[str, Any] = {}
        self.tests: dict[str, dict] = {name: dict(status='not run') for name in tests}
        self.rows: dict[str, dict] = {r.name: dict(r._asdict(), status='not run') for r in rows}
        folder.mkdir(parents=True, exist_ok=True)
        self._save()

    @property
    def has_failures(self) -> bool:
        """Whether a test or a row failed. Running out of memory or of time is a finding."""
        return any(r['status'] == 'failed' for r in [*self.tests.values(), *self.rows.values()])

    def describe(self, facts: dict[str, Any]) -> None:
        """Add facts about the machine."""
        self.machine.update(facts)
        self._save()

    def add_tests(self, name: str, result: dict[str, Any]) -> None:
        """Record and print a run of tests."""
        self.tests[name] = result
        self._save()
        print(_format_tests(name, result), flush=True)

    def add_row(self, row: Row, result: dict[str, Any]) -> None:
        """Record and print a row."""
        self.rows[row.name].update(result)
        self._update_ratios()
        self._save()
        print(_format_row(row.name, self.rows[row.name]), flush=True)

    def _update_ratios(self) -> None:
        """Compare each row of ours with each baseline of its job, at that baseline's best batch."""
        measured = [row for row in self.rows.values() if row['status'] == 'measured']
        baselines = [row for row in measured if row['variant'] in BASELINES]
        baselines.sort(key=lambda row: row['pairs_per_second'])
        for row in measured:
            if row['variant'] not in BASELINES:
                row['ratios'] = {
                    other['variant']: row['pairs_per_second'] / other['pairs_per_second']
                    for other in baselines
                    if other['job'] == row['job']
                }

    def format_table(self) -> str:
        """Return the report as Markdown."""
        title = 'GPU report' if self._on_gpu else 'Rehearsal on the CPU, with a tiny model'
        lines = [f'# {title}', '']
        lines += [_format_fact(*item) for item in self.machine.items()]
        lines += [_format_tests(*item) for item in self.tests.items()]
        lines += ['', f'| {" | ".join(_COLUMNS)} |', '|---' * len(_COLUMNS) + '|']
        ordered = sorted(self.rows.items(), key=lambda item: [item[1][key] for key in Row._fields])
        lines += [_format_row(*item) for item in ordered]
        ours = [row for row in self.rows.values() if row['job'] == 'pretrain' and 'ratios' in row]
        if self._on_gpu and ours:
            best = max(row['mfu'] for row in ours)
            lines += [
                '',
                f'Best MFU in pretraining: {best:.1%}. The goal on an H100: {MFU_GOAL:.0%}.',
            ]
        return '\n'.join(lines) + '\n'

    def _save(self) -> None:
        content = dict(on_gpu=self._on_gpu, machine=self.machine, tests=self.tests, rows=self.rows)
        _replace_file(self._folder / 'report.json', json.dumps(content, indent=2) + '\n')
        _replace_file(self._folder / 'report.md', self.format_table())
