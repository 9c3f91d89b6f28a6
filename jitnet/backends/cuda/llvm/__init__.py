"""From generated source to PTX and cubins."""
