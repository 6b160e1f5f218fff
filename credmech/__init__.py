"""Fast, exact mechanistic interpretability for language and vision-language models.

Names load on first use, so that importing credmech does not wait for torch. `__init__.pyi` is the
one list of them, for this module and for type checkers.
"""

import lazy_loader

__version__ = "0.12.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
