"""Differential operators and energies on meshes."""
