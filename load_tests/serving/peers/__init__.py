"""Other servers, each on the stock INT8 export. They give seqserve's reply, and check no input."""
