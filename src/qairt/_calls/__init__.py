"""Takes a call from its inputs to results that have been judged."""
