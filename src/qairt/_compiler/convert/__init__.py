"""The steps that give a user's graph the shapes and the boundary that were asked for."""
