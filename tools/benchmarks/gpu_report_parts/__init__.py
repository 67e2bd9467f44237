"""The parts of gpu_report.py. Only `measuring` imports more than the standard library."""
