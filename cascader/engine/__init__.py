"""The compiled core: the cycle model, the timeline, lowering, and the search's inner loops.

Its C++ is in `src/`. It knows no file format and no family: Python hands it plain values, and it
asks back for what only a back end or a user's Part can say.
"""
