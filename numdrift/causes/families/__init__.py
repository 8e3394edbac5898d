"""Families of causes. Each proposes edits of the reference's recipe; the catalogue says where it applies."""
