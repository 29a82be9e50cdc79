"""The drafter protocol, the layers that families share, and the families."""
