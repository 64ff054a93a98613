"""Repair, remeshing and closest-point queries of surfaces without correspondence."""
