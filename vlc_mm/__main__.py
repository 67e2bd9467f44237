"""Makes `python -m vlc_mm` the same as `vlc-mm`."""

from vlc_mm.cli import main

raise SystemExit(main())
