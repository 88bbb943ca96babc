"""Train a CycleGAN, export it, and translate pictures through checked backends.

>>> import cyclegan_export as cgx
>>> model = cgx.load("bundled")
>>> model("photo.jpg").save("drawn.png")
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
