"""The relative poses of the bodies of a shape: its connected components."""
