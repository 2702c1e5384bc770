"""Runs the doorbell on the host, with Cascader's model of the NPU: run.py PROGRAM"""

import subprocess
import sys

import numpy as np

from cascader.checker.bare import run_payload


def received(stream):
    length = int.from_bytes(stream.read(4), sys.byteorder)
    return np.frombuffer(stream.read(length), np.uint8).copy()


with subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as board:
    while len(commands := received(board.stdout)):
        constants, arena = received(board.stdout), received(board.stdout)
        run_payload(commands, [constants, arena])
        board.stdin.write(arena.tobytes())
        board.stdin.flush()
sys.exit(board.returncode)
