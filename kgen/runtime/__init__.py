"""Private. Devices, and the launching of plans on their buffers."""
