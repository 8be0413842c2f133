"""What is trained: the linear probe, or the backbone, as a whole or through adapters."""
