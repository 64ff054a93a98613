"""Registration of one template mesh to each surface of a cohort."""
