"""Describe a checkpoint."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm info`."""


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    raise NotImplementedError
