"""Drafters for other engines and other people: packaging, the model card, the Hub."""
