"""Flags in, tables and progress out. Nothing heavy is imported until a command runs."""
