"""The only code that knows transformers' internals: loading, templates, the cache and attention."""
