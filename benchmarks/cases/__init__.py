"""geomjax's benchmark cases, with one module per suite.

Timings use only the public API, so that they can measure another checkout. Cases import file
libraries inside functions, because an accelerator host may have only JAX, NumPy, SciPy and Equinox.
"""
