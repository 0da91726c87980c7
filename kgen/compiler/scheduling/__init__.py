"""How a stage is spread over workgroups, threads and registers."""
