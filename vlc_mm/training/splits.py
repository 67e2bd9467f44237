"""Divides a run's annotations between training and validation."""

from mmengine.config import Config
from mmengine.hooks import Hook


def apply_split_settings(config: Config) -> None:
    """Complete the data sets' splits, in place."""


class SharedPhotosHook(Hook):
    """Reports the photos that training and validation share."""
