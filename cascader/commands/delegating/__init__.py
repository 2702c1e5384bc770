"""What the partitioner does with each delegate. None of it needs ExecuTorch."""
