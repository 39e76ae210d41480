"""The operations that a model is made of, each with an XLA version that runs anywhere and with faster ones.

An operation that has a GPU kernel is a package. Its `__init__.py` names what callers use, and its files are:

    api.py     the functions to call, which choose a version by their `version` argument and by the shapes
    base.py    the types and formulas that the versions share
    xla.py     the reference in plain JAX, unless that is so short that it stands in api.py
    *gpu.py    Mosaic GPU kernels for Hopper; `mosaic.py` explains their terms
    x86.py     the call into the C++ library in native/

Only the `*gpu.py` files load Pallas. That is slow, so api.py imports them inside the branches that need them.
`selection.py` chooses the versions for a device, and trials/ has inputs on which they are compared.
"""
