"""Bounds the length of every call of the driver, in a program that is already lowered.

`bounded` is the way in. It slices the timeline: `moments` chooses when each call ends, `pieces`
cuts the kernels that run across those moments, and `spills` saves what the fast memory holds then.
"""
