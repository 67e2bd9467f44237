"""Train a model. This is `vlc-mm train`, at the path where OpenMMLab projects keep it."""

import sys

from vlc_mm.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
