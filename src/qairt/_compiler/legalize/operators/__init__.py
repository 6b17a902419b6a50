"""Rules for operators that the NPU lacks or gets wrong, one family to a file."""
