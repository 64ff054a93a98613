"""Mathematics on one small matrix, written with a field per component and mapped over batches."""
