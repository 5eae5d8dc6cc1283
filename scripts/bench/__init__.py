"""The benchmark: mmcap and a tuned PyTorch peer, in turns, on the same generated data."""
