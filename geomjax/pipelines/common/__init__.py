"""The run context, checkpoints, outputs and provenance that commands share."""
