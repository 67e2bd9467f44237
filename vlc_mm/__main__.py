from vlc_mm.cli import main

raise SystemExit(main())
