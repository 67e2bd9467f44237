"""Shared by the tests of work directories."""

BEST = dict(default_hooks__checkpoint__save_best='mlm_loss', train_cfg__val_interval=2)


def snapshot(folder):
    files = (file for file in folder.rglob('*') if file.is_file() and file.name != '.lock')
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
