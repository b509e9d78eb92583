"""Change how a model is held and run: amp levels, recompute, sharding and quantisation."""
