"""A scheduled stage to thread IR."""
