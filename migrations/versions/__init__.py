"""One revision a file, named `NNNN_what.py`."""
