"""The classes that copies of earlier notebooks use. They only pass calls on to the library; use that in new work."""
