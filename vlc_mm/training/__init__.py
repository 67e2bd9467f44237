"""Training and testing runs: loading a config, checking it, and driving the runner."""
