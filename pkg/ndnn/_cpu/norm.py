"""Plans for the CPU's norm kernels."""
