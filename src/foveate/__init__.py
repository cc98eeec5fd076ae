"""A durable agent runtime for images, documents, audio and video."""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# make_read_router requires the serve extra, and `from foveate import *` must work without it.
__all__ = [name for name in _names if name != "make_read_router"]
