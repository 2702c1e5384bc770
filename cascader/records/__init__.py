"""A graph of Parts to and from its record in a plan, which needs no rule and no rewrite."""
