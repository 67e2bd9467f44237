"""Collects the wheels that gpu_report.py needs beside torch, and installs them with no network.

Run this file to collect them, as `make wheels` does.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

MAX_BYTES = 60_000_000
# OpenMMLab imports these, and the measurements call none. The first three would take 160 MB.
PLACEHOLDERS = ('cv2', 'pyarrow', 'scipy', 'pycocotools', 'shapely')
# pip also collects what these depend on.
_WITH_DEPENDENCIES = """
    addict cycler einops exceptiongroup hypothesis importlib-metadata mat4py modelindex pip
    pyparsing pytest python-dateutil pyyaml rich safetensors six termcolor terminaltables
    tokenizers<1 tomli tqdm yapf
"""
# These depend on the placeholders, on what comes with torchvision, or on the list above.
_COMPILED = 'contourpy kiwisolver matplotlib'
_PURE_PYTHON = 'fonttools mmcv-lite mmdet mmengine mmpretrain'
# Debian 10 and RHEL 8 have this version of glibc, which torch's own wheels need too.
_GLIBC_MINOR = 28
_REQUIREMENTS = Path(__file__).resolve().parents[3] / 'requirements'


def _download(folder: str, python: str, platforms: list[str], *arguments: str) -> None:
    command = [sys.executable, '-m', 'pip', 'download', '-q', '-d', folder, '--only-binary=:all:']
    command += [f'--python-version={python}', *(f'--platform={name}' for name in platforms)]
    command += [f'--constraint={_REQUIREMENTS / name}' for name in ('runtime.txt', 'mmcv.txt')]
    if subprocess.run([*command, *arguments]).returncode:
        sys.exit(f'pip could not collect the wheels for Python {python}. See its message above.')


def collect(folder: Path, pythons: list[str], machine: str) -> int:
    """Replace the wheels in `folder` with those for Linux and each Python. Return their size."""
    tags = ['manylinux2014', *(f'manylinux_2_{minor}' for minor in range(17, _GLIBC_MINOR + 1))]
    platforms = [f'{tag}_{machine}' for tag in tags]
    with tempfile.TemporaryDirectory() as scratch:
        _download(scratch, pythons[0], ['any'], '--no-deps', *_PURE_PYTHON.split())
        for python in pythons:
            _download(scratch, python, platforms, *_WITH_DEPENDENCIES.split())
            _download(scratch, python, platforms, '--no-deps', *_COMPILED.split())
        for old in folder.glob('*.whl'):
            old.unlink()
        shutil.copytree(scratch, folder, dirs_exist_ok=True)
    folder.chmod(0o755)
    return sum(wheel.stat().st_size for wheel in folder.glob('*.whl'))


def _is_installed(distribution: str) -> bool:
    names = [distribution, 'mmcv'] if distribution == 'mmcv_lite' else [distribution]
    return any(next(iter(metadata.distributions(name=name)), None) for name in names)


def install_missing(folder: Path, site: Path) -> dict[str, list[str]]:
    """Put in `site` the packages that this Python lacks, from the wheels in `folder`.

    Returns:
        The names of those installed, as `from_wheels`, and of the `placeholders`.
    """
    site.mkdir()
    offered = {wheel.name.partition('-')[0].lower() for wheel in folder.glob('*.whl')}
    if not offered and not all(map(find_spec, ('mmpretrain', 'mmdet', 'pytest', 'hypothesis'))):
        sys.exit(
            f'{sys.executable} lacks OpenMMLab or the test tools, and {folder} holds no wheels. '
            'Run `make wheels` on a machine with a network, and copy that folder here.'
        )
    if missing := sorted(name for name in offered - {'pip'} if not _is_installed(name)):
        # pip runs from its own wheel, since some environments have none.
        environment = dict(os.environ, PYTHONPATH=str(next(folder.glob('pip-*.whl'), '')))
        environment['PIP_CONFIG_FILE'] = os.devnull
        command = [sys.executable, '-m', 'pip', '--isolated', 'install', '-q', '--no-index']
        command += ['--no-deps', '--no-compile', f'--find-links={folder}', f'--target={site}']
        done = subprocess.run([*command, *missing], env=environment, capture_output=True, text=True)
        if done.returncode:
            python = '{}.{}'.format(*sys.version_info)
            sys.exit(
                f'{done.stderr}The wheels in {folder} do not suit this machine. Collect others: '
                f'make wheels WHEELS_FLAGS="--python {python} --machine {platform.machine()}"'
            )
    placeholders = [name for name in PLACEHOLDERS if find_spec(name) is None]
    for name in placeholders:
        shutil.copy(Path(__file__).with_name('placeholder.py'), site / f'{name}.py')
    return dict(from_wheels=missing, placeholders=placeholders)


def main() -> None:
    """Collect the wheels, and fail if they are too large."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument('folder', type=Path)
    # 3.12 is Ubuntu 24.04's, and so that of most GPU images.
    pythons = sorted({'{}.{}'.format(*sys.version_info), '3.12'})
    parser.add_argument('--python', nargs='+', default=pythons, help="the GPU machine's versions")
    parser.add_argument('--machine', default='x86_64', help="the GPU machine's `uname -m`")
    args = parser.parse_args()
    size = collect(args.folder, args.python, args.machine)
    print(f'{args.folder}: {size / 1e6:.1f} MB, for Python {" and ".join(args.python)}.')
    if size > MAX_BYTES:
        sys.exit(f'That is over {MAX_BYTES / 1e6:.0f} MB. Name fewer versions with --python.')


if __name__ == '__main__':
    main()
