"""What the host and a worker share. It needs only the standard library of Python 3.10."""
