"""Bayesian cell-type-specific expression and differential expression from bulk RNA-seq."""

import lazy_loader

# PyMC takes seconds to import, so the names in __init__.pyi load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
