"""The ring all-reduce: tiling, schedule, codecs, executors and the DDP hook."""
