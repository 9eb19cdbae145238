"""A lab's members: their way in, and who uses what."""
