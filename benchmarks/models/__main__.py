"""`python -m benchmarks.models`."""

from benchmarks.models.running import main

if __name__ == "__main__":
    main()
