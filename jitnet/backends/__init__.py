"""Devices: one small protocol, and its implementations."""
