"""An application's plan, for the terminal and as a page."""
