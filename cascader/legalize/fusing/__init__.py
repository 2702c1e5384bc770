"""Passes from Parts to fewer or faster Parts."""
