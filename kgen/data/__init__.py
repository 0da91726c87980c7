"""Datasets on the host, and a loader that brings them to the device in batches."""

from kgen.data.datasets import ArrayDataset, Dataset, split
from kgen.data.loader import DataLoader
from kgen.data.transforms import Compose, RandomCrop, RandomHorizontalFlip

__all__ = ["ArrayDataset", "Compose", "DataLoader", "Dataset", "RandomCrop", "RandomHorizontalFlip", "split"]
