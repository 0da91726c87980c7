"""Private. Types, nodes and index algebra of the two IRs, with their verifiers and text form."""
