"""Speed and memory beside the peers, in one run. `python -m benchmarks --help` lists the options."""
