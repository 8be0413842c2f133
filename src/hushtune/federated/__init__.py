"""Training across sites: one protocol, one round loop, and a server half and a site half for each method."""
