"""What each backend compiles and loads, behind one interface."""
