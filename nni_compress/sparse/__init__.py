"""Making a pruned model faster, by running its layers on the sparse kernel."""
