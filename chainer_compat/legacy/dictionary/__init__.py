"""Reading a recipe's dictionary, and checking that token ids keep their meaning."""
