"""The commands, for an application: from its models' planners to one plan, and its files."""
