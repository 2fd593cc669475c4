"""From a torch network to a verified bundle."""
