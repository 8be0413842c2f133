"""A frozen image–text model whose text side takes a soft prompt. Training and prediction share it."""
