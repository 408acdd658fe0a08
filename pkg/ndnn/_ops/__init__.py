"""The front end: a module for each family of operators, written once for every device."""
