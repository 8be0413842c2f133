"""Helpers that know nothing of privacy: the console, files, hashes, matrix products and the allocator."""
