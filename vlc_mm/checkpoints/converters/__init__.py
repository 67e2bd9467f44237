"""Converters between other projects' parameter names and ours, one module for each."""
