"""What is worked out at compile time so that an overflow can be told at run time."""
