"""The syntax of each family's tool calls."""
