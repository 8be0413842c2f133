"""The one options model: flags, TOML keys and Python keywords are the fields of these classes."""
