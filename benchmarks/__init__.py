"""Latency, throughput and memory benchmarks. See `python -m benchmarks.speed --help`."""
