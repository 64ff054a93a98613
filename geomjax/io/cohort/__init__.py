"""Reading a cohort, and validating its files against each other."""
