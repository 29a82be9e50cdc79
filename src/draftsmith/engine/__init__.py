"""The inference engine: scheduler, model runner, proposers and verifiers."""
