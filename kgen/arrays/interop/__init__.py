"""Other libraries' tensors, an application's wgpu buffers, and kernels in other processes."""
