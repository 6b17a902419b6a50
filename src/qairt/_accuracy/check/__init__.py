"""`check`: what the NPU would reject or get wrong, before anything is compiled."""
