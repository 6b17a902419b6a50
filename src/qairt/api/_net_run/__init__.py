"""The drop-in for qnn-net-run."""
