"""The HTTP face: guards that every request passes, and a file for each dialect."""
