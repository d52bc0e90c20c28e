"""Moves validated input to a device, builds its backend, and converts results back to the input's units and type."""
