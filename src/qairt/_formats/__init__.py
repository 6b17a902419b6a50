"""The files that are read and written: manifests, input lists, encodings and backend JSON."""
