"""Optimisers. A step is one fused pass over each tensor, and all that changes between steps lives on the device."""

from kgen.optim.adam import LAMB, Adam, AdamW
from kgen.optim.descent import SGD, Adagrad, RMSprop
from kgen.optim.luminav import LuminaV
from kgen.optim.optimizer import Optimizer
from kgen.pickles import publish as _publish

__all__ = ["LAMB", "SGD", "Adagrad", "Adam", "AdamW", "LuminaV", "Optimizer", "RMSprop"]
_publish(__name__, __all__)
