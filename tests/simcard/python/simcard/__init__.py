"""The Python half of the simulated cards. tests/simcard/README.md says what they show.

`startup` loads the C++ half, which is in `tests/simcard/card`, and then the modules beside this
one. Tests read the simulator's counters through `simcard.probes`.
"""
