"""The front end for PyTorch models. `capture.py` is its way in."""
