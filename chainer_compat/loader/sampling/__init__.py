"""The indices of each epoch for each rank, and the state of the sampler that yields them."""
