"""The run folder and its formats: the record, checkpoints, the release and its model card."""
