"""The worker: a model, its cache, and the loop that runs sequences through them."""
