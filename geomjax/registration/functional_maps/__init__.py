"""Correspondence between surfaces in any pose, by maps between their Laplace eigenfunctions."""
