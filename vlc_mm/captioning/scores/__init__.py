"""Scores of captions against their references. These modules need no torch."""
