"""Private. Devices, arrays, memory and caches."""
