"""Writes in place: buffer aliasing, and what keeps a run that overwrites its inputs atomic."""
