"""The public functions: read, train, write, report."""
