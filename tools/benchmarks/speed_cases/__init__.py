"""The comparisons that `speed.py` runs, their inputs, and the code that measures them."""
