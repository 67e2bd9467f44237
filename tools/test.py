"""The same as `vlc-mm test`."""

import sys

from vlc_mm.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
