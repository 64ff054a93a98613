"""Readers and writers of file formats, on NumPy arrays. `registry` lists them.

Nothing here imports JAX, so that the reader subprocess starts quickly. A reader raises
`ValueError` with the cause, and its caller adds the file name.
"""
