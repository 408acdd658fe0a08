"""Channel affine and the norms, and their gradients."""
