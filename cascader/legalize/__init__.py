"""Turns a network's layers into the Parts that the NPU really runs.

    passes.py   Which passes run, and in what order. Start here.
    fusing/     Parts to fewer or faster Parts: views, fused functions, chains, packed pixels
    rewrites/   Layers to other layers that give the same results
    rules/      One layer to Parts, for each operator
    building/   What a rule is written with, and how the registry picks one

Each imports only from those below it.
"""
