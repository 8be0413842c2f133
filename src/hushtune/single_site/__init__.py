"""Fine-tuning at one site: its recipe, its two phases, and the diagnostics that steer nothing."""
