"""Preprocessing: from parsed columns to a scaled feature matrix."""
