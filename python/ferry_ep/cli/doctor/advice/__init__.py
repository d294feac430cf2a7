"""The text of every finding: its title, what the problem costs, and its remedies."""
