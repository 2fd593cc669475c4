"""Other servers, on the same exported graph. They give seqserve's reply, and check no input."""
