"""Private. Printers from thread IR to shader languages. They make no decisions."""
