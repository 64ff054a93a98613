"""Permutation tests, and the dependence between rows that they respect."""
