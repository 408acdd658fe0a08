"""Plans for the CPU's pool kernels."""
