"""The search for the fastest way to compile a model, among those that only sometimes win."""
