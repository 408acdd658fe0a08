"""Plans for the CPU's conv kernels."""
