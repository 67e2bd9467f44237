"""Write the features of images and texts to a file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm embed`."""


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    raise NotImplementedError
