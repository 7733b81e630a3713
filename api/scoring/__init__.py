"""Logprobs of given text: `score`, `choose` and `next_token_logprobs`."""
