"""Every public call against its fastest baseline. These are not asv benchmarks: ratios are valid only within a run."""
