"""Compiling mmcap's programs for accelerators ahead of time, on a machine that has none."""
