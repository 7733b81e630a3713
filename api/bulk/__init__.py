"""`logitrt score`: a file of rows in, the same rows with their scores out."""
