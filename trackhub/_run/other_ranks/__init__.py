"""What the other ranks of a `torch.distributed` job send to rank 0: failures, values to reduce, and plain points."""
