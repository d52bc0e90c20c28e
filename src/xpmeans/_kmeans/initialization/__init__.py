"""Sampling rows and choosing initial centers."""
