"""Draw a run: self-contained HTML pages and their figures."""
