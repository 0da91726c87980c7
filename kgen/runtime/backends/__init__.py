"""The interface to a GPU API, the state that is kept above it, and its two implementations."""
