"""The parts of benchmark.py. A cell of its grid is one model on one job."""
