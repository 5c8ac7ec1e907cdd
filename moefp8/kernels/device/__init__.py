"""The kernels, in the CuTe DSL. Only a cache miss imports this package."""
