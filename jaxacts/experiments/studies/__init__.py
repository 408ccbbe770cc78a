"""The saved state of comparisons: plans, run results, statistics and merging. It trains nothing."""
