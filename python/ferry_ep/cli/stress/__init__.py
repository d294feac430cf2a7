"""``ferry-ep stress``: several jobs at once, on random work, with every row checked."""
