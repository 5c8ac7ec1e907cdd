"""Which GPU this is, and how kernels are cached, loaded and launched on it."""
