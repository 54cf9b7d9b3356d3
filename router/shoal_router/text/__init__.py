"""Text to tokens and back: the tokenizer, the chat template and the stream of a reply."""
