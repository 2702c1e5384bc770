"""Several models on one NPU and in one arena. It chooses among plans, and knows nothing of stripes.

Read `response` first, for how turns are scheduled, and then `choice` and `layout`.
"""
