"""Other libraries, each with its own defaults.

These modules run in the interpreter of a peer, which may be Python 3.8 and may lack geomjax. They
import the library inside functions, so that the registry loads without it.
"""
