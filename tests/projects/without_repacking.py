"""Have bitsandbytes treat a 4-bit weight on a CPU as it does on a card.

On some CPUs it repacks the weight for an evaluation, and unpacks it only on the ranks that call
`state_dict`. Under DDP that is rank 0, and in stage 3 all, so their next losses would differ.
"""

import bitsandbytes.nn.modules

bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
