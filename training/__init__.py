"""Turn batches into models: an async epoch runner for plain PyTorch.

Names load on first use, so that an actor process can import this package without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
