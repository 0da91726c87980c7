"""Private. Arrays, devices and kernel calls. `docs/architecture.md` follows a call through these modules."""
