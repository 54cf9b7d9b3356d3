"""Back ends: the operations that models are written against, and what runs them."""
