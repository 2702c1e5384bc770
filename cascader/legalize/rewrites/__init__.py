"""Passes from layers to other layers that give the same results."""
