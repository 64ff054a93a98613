"""Large deformation diffeomorphic metric mapping."""
