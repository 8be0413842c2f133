"""The private step and the probe, shared by one site and many."""
