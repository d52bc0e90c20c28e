"""The search for better centers before the final Lloyd run."""
