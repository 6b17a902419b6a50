"""What every layer uses: tensors, chips, errors, the source map and the cache."""
