"""The portable backend, in the pure Array API."""
