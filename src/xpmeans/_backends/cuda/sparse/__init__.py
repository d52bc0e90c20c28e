"""The backend for CSR rows on a GPU."""
