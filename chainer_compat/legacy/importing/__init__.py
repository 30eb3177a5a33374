"""The import hook, and the rewriting of a recipe's source as it loads."""
