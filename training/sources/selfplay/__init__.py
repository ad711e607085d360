"""Go records as training batches, from files or from workers that are playing now.

Names load on first use, and none of them loads torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
