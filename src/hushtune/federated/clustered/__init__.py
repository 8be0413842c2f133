"""RC-DPFL and its baselines: a few models, each shared by a cluster of sites. See docs/clustering.md."""
