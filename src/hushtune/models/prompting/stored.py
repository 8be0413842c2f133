"""The names in a release of prompts."""

FORMAT = 1
GLOBAL_FILE = "global.safetensors"
PROMPT = "prompt"  # Prompts × length × token width. There is one prompt, or for transport the global and the local.
TEXT_FEATURES = "text_features"  # Prompts × classes × feature width, each of unit length.
