"""Copies between the host and the device. `routes` chooses how each one goes."""
