"""Test a checkpoint. This is `vlc-mm test`, at the path where OpenMMLab projects keep it."""

import sys

from vlc_mm.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
