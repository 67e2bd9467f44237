"""The heads that turn a backbone's hidden states into predictions and losses."""
