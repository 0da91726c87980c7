"""The oracle: an interpreter of the tensor IR in NumPy. It defines what a kernel means, and is the "cpu" device."""

from kgen.runtime.oracle.interpreter import check_asserts, run

__all__ = ["check_asserts", "run"]
