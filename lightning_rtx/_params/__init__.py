"""Where parameters and their state live: fp32 masters and shards."""
