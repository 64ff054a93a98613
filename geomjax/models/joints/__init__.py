"""Estimation of the relative poses and the contacts of bodies from training shapes."""
