"""The one-file HTML report of a grounding run."""
