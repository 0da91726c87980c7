"""What several tests share: devices, inputs with their answers, and outside judges."""

from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples"
"""Files that the first release wrote, which every later one must open."""
