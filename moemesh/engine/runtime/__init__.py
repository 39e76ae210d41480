"""Starting JAX: devices, their memory, the compilation cache and child processes."""
