"""The router: HTTP, text, and the live sequences. It never sees a tensor."""
