"""The Python half of the simulated cards. docs/cuda.md says what they show and what they cannot.

`startup` loads the C++ half, which is in `tests/simcard/card`, and then the modules beside this
one. Tests read the simulator's counters through `simcard.probes`.
"""
