"""Plans convolution, its weight's gradient, and the adjoint of its padding."""
