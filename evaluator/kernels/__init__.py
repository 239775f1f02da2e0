"""What all Numba kernels share: compilation and caching, a hash table of rows, and random number generators."""
