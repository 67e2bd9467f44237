"""The task models: each joins a backbone to its heads, and defines `loss` and `predict`."""
