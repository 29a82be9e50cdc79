"""Most processors need torchvision, which `make test-images` installs apart from the environment."""

import helpers.torchvision_ops  # noqa: F401
