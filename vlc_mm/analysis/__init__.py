"""Figures and reports that show what a model has learned: `vlc-mm draw` and `vlc-mm report`."""
