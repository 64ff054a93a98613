"""Reconstruction of whole shapes from partial scans in any pose."""
