"""The op library. Each op is kernels in the public language, and ordinary Python that picks among them."""
