"""Draw training samples as the model will see them."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm browse`."""


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    raise NotImplementedError
