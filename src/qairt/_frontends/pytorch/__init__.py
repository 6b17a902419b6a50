"""PyTorch's models, through its own exporters. Importing any module here imports PyTorch."""
