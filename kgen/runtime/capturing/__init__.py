"""`kg.capture`: a function's launches are recorded while it runs, and later calls replay them."""
