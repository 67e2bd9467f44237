import json
import shutil

from tests.support import ROOT, python


def test_the_wheel_runs_the_quick_start_outside_the_checkout(tmp_path):
    source, site = tmp_path / 'source', tmp_path / 'site'
    skipped = shutil.ignore_patterns(
        '.venv*', '.git', '.*_cache', 'work_dirs', 'data', 'build', '*.egg-info'
    )
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    python('-m', 'build', '--outdir', tmp_path, source)
    [wheel] = tmp_path.glob('*-py3-none-any.whl')
    python('-m', 'pip', 'install', '--no-deps', '--no-index', '--target', site, wheel)
    shutil.rmtree(source)

    outside = dict(cwd=tmp_path, PYTHONPATH=str(site), HF_HUB_OFFLINE='1')
    assert str(site) in python('-c', 'import vlc_mm; print(vlc_mm.__file__)', **outside).stdout
    python(site / 'bin/vlc-mm', 'quickstart', '--scale', '0.002', **outside)
    metrics = json.loads((tmp_path / 'work_dirs/quickstart/metrics.json').read_text())
    assert all(0 <= value <= 1 for value in metrics.values())
    assert (site / 'vlc_mm/.mim/tools/train.py').is_file()
