"""From generated source to object code for a processor, and the runner."""
