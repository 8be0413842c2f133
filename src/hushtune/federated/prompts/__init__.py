"""Federated prompt learning: DP-FPL and its baselines, on a frozen image–text model."""
