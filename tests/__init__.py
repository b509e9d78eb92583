"""In these tests a toy model stands for a large one, so `compression: auto` compresses it too.

Programs that do not import this package, and `tests/ring/test_auto.py`, have the real limit.
"""

from lightning_rtx._config import sections

LEAST_COMPRESSED_BYTES, sections._LEAST_COMPRESSED_BYTES = sections._LEAST_COMPRESSED_BYTES, 0
