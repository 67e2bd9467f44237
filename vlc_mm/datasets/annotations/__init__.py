"""The machinery that reads annotation files. The formats themselves are in `datasets.formats`.

- `base`: the `Record` that every format yields, the base class of formats, and their registry.
- `reading`: picks a file's format, runs it, and checks its records. Data sets call this.
- The other modules are helpers that several formats share.
"""
