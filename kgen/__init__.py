"""kgen: tensor formulas in Python, compiled to fast kernels for any GPU."""
