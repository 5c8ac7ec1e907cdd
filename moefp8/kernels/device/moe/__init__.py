"""The kernels around the GEMMs: route, sort, quantise and combine."""
