"""Datasets on the host, and a loader that brings them to the device in batches."""

from kgen.data.datasets import ArrayDataset, Dataset, split
from kgen.data.loader import DataLoader
from kgen.data.transforms import Compose, RandomCrop, RandomHorizontalFlip
from kgen.pickles import publish as _publish

__all__ = ["ArrayDataset", "Compose", "DataLoader", "Dataset", "RandomCrop", "RandomHorizontalFlip", "split"]
_publish(__name__, __all__)
