"""Printing a kernel as Python over tiles: what the schedules of all devices share."""
