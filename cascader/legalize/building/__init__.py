"""What a rule is written with, and how the registry picks one."""
