"""The arguments of other engines' scripts that are not ours, and what becomes of each."""
