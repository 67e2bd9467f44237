"""The image-text encoders. Each implements the interface in `staged`, so start there."""
