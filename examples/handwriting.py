"""Handwritten digits as a training and a test dataset. Images are `[1, side, side]`, from 0 to 1."""

import gzip
import http.client
import math
import urllib.request
import zlib

import numpy as np

from kgen import data

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
FILES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


class DataError(Exception):
    """The files of a dataset are missing, damaged or cannot be fetched."""

    pass


def digits():
    """The 8 x 8 digits of the UCI repository that scikit-learn ships, a fifth of them held out."""
    from sklearn.datasets import load_digits

    loaded = load_digits()
    return data.split(data.ArrayDataset(np.float32(loaded.images[:, None] / 16), loaded.target), [0.8, 0.2])


def mnist(folder):
    """MNIST's training and test datasets, from its four files in `folder`."""
    datasets = []
    for names in FILES[:2], FILES[2:]:
        images, labels = (_read(folder, name) for name in names)
        if not 0 < len(images) == len(labels) or images.shape[1] != images.shape[2] or labels.max() > 9:
            raise DataError(f"{' and '.join(names)} in {folder} are not square images with a digit for each")
        datasets.append(data.ArrayDataset(images[:, None] / np.float32(255), labels.astype(np.int32)))
    return datasets


def download(folder, url):
    """Fetches the files that `folder` lacks. Only a whole, valid one gets its name."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        if not _found(folder, name):
            address = f"{url.rstrip('/')}/{name}.gz"
            print(f"Fetching {address}")
            try:
                with urllib.request.urlopen(address, timeout=60) as response:
                    content = response.read()
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise DataError(f"{address} cannot be fetched: {error}") from None
            _parse(content, name, address)
            partial = folder / f"{name}.partial"
            partial.write_bytes(content)
            partial.replace(folder / f"{name}.gz")


def _found(folder, name):
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def _read(folder, name):
    if not (path := _found(folder, name)):
        raise DataError(f"{folder} lacks {name}. Pass --download to fetch MNIST, or --digits to do without.")
    return _parse(path.read_bytes(), name, path)


def _parse(content, name, origin):
    """An IDX file of bytes: 0, 0, 8, the rank, each extent in four big-endian bytes, and the elements."""
    rank = 3 if "idx3" in name else 1
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, gzip.BadGzipFile, zlib.error):
        content = b""
    shape = [int.from_bytes(content[4 * n : 4 * n + 4]) for n in range(1, rank + 1)]
    if content[:4] != bytes([0, 0, 8, rank]) or len(content) != 4 + 4 * rank + math.prod(shape):
        raise DataError(f"{origin} is cut short, or is no IDX file")
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
