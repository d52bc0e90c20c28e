"""The CPU solver for many small problems: each kernel call runs one stage for a whole batch of them."""
