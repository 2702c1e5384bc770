"""Turns plans of versions 1 and 2 into today's. No other package knows of those versions.

They hold their steps, but not the graph that the steps compute. It is worked out again without
asking the rules to repeat their old decisions:

| Module | Recovers | From |
|---|---|---|
| `regions` | What each Part reads and writes | The addresses in its steps |
| `constants` | Filters, tables and operands | Today's graphs of the model, by name |
| `forms` | Weights that an old rewrite had recast | The same weights in their plain form |
| `graphs` | The graph | All of those |
| `plans` | The plan | That graph, once it has reproduced the reference |

Those versions are closed, so nothing here follows a change to the planner.
"""
