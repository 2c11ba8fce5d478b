"""Other libraries' arrays, and PyTorch's operators."""
