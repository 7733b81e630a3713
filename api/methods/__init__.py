"""The methods of `LLM` that run inputs. Their overloads tell a type checker that a list gives a list."""
