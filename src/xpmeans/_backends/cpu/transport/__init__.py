"""The transportation problem that assigns rows to clusters under size limits."""
