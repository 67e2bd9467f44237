"""The same as `vlc-mm train`."""

import sys

from vlc_mm.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
