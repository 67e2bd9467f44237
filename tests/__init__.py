# Without this, a stray `tests` package in site-packages wins in the processes that tests start.
