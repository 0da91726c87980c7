"""kgen beside PyTorch on one GPU. Run `python -m benchmarks`."""
