"""Private. What `kgen explain` and `kgen bench` work out: a call's costs, a shader's occupancy and a device's peaks."""
