"""The single-file HTML page that `vlc_mm.analysis.report` writes for a grounding run."""
