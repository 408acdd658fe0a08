"""What the operators and the devices share: problems, arrays, options, geometry, calls and layers."""
