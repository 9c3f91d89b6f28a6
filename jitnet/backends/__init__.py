"""The backend protocol, and its implementations for each device."""
