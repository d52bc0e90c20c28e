"""The limits that decide when a cluster's statistics have lost too many digits, and are accumulated again."""

# The largest allowed ratio of a statistic's accumulated magnitude to its value. At this ratio float64 sums keep 11
# digits; float32 cannot afford to lose as many.
MAX_CANCELLATION_RATIO = 2.0**16
MAX_FLOAT32_CANCELLATION_RATIO = 8.0
# Each recomputation gains about 15 digits on a cluster's shift point, and float64 spans about 600.
MAX_RECOMPUTATIONS = 40
