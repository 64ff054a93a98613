"""Sparse operators on graphs, applied as gathers and dense block products."""
