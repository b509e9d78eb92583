"""Checkpoints on the disk: saves that survive a kill, and machines that lack one."""
