"""One operation to a module: its XLA version and its fast versions, behind one function."""
