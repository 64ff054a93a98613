"""Principal component analysis on manifolds."""
