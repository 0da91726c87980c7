"""Private. `kg.Array` and `kg.Kernel`, with deferred work, gradients and other libraries' tensors."""
