"""Language models of the Llama family: building, generating and shipping."""
