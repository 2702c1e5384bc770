"""The user's board in the loop: probes that run on it, their logs, and what those tell.

    plan ─walkthrough─┐                                  ┌─ profiling ─▶ the wrong cascade, times
                      ├▶ script ─source▶ C ─(board)▶ log ┤
    NPU ─examination──┘                                  └─ diagnosis, calibration ─▶ a board file

A log holds only verdicts and counts. Whoever reads one makes the same trials again, from the plan
or from the examination's header, and a fingerprint on every line proves that they are the same.
"""
