"""Runs a kernel over an array that is larger than a worker's memory, with Dask's `map_blocks`.

pip install "dask[array,distributed]"
python examples/cluster/blocks.py [ROWS]
"""

import sys

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import kgen as kg

COLUMNS, BLOCK_ROWS = 1024, 4096
WORKER_BYTES = 1 << 30
"""Python and a GPU's driver take up to half of it, and Dask pauses a worker that comes near its limit."""


@kg.kernel
def spread(x):
    """The standard deviation of each row."""
    row, column = kg.axes(2)
    deviation = x[row, column] - kg.mean(x[row, column], over=column)
    return kg.sqrt(kg.mean(deviation**2, over=column)).order(row)


def readings(rows: np.ndarray) -> np.ndarray:
    """Stands for a block of a file. Row `n` alternates between `n % 100` and its negative."""
    return (rows % 100).astype(np.float32)[:, None] * np.resize(np.float32([1, -1]), COLUMNS)


def main(count: int) -> None:
    rows = da.arange(count, chunks=BLOCK_ROWS)
    x = rows.map_blocks(readings, new_axis=1, chunks=(rows.chunks[0], (COLUMNS,)), meta=np.empty((0, 0), np.float32))
    # The kernel travels with its source. Each worker opens its own device, and compiles once.
    spreads = x.map_blocks(spread, drop_axis=1, meta=np.empty(0, np.float32))
    options = {"threads_per_worker": 1, "memory_limit": WORKER_BYTES, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        error = np.abs(spreads.compute() - np.arange(count) % 100).max()
        devices = client.run(lambda: kg.best_device()[0].name)
    print(f"{x.nbytes >> 20} MiB in {x.npartitions} blocks, on workers of {WORKER_BYTES >> 20} MiB each")
    print(f"devices: {', '.join(devices.values())}")
    print(f"largest error: {error:.1e}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1 << 19)
