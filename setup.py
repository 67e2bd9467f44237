"""Adds one build step to pyproject.toml: OpenMMLab looks for a package's configs in its `.mim`."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    """Builds a package that also holds the configs, the tools and the model index."""

    def run(self) -> None:
        """Build as usual, then copy those files into `vlc_mm/.mim`."""
        super().run()
        if self.editable_mode:  # The checkout has links there.
            return
        target = Path(self.build_lib, 'vlc_mm', '.mim')
        shutil.rmtree(target, ignore_errors=True)
        for folder in ('configs', 'tools'):
            shutil.copytree(folder, target / folder, ignore=shutil.ignore_patterns('__pycache__'))
        shutil.copy('model-index.yml', target)


setup(cmdclass={'build_py': BuildWithConfigs})
