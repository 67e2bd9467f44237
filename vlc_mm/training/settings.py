"""Refuses settings that would have no effect, before a model is built or downloaded."""

from mmengine.config import Config


def check_settings(config: Config) -> None:
    """Raise `InputError` for a setting that nothing would read."""
