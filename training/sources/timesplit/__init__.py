"""Logs that land in one folder every few minutes, read one window of time after another.

Names load on first use, so that a converter process pays for neither fsspec nor torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
