"""Predictions from a checkpoint alone."""
