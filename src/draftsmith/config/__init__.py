"""The recipe schema, its loader, and the options of each command."""
