"""Plans for the CPU's fc kernels."""
