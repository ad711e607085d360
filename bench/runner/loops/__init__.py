"""One module for each training loop.

Its `train(model, loader)` trains for one epoch, and returns the mean loss and the seconds taken.
"""
