"""Load tests of the service, on loopback."""
