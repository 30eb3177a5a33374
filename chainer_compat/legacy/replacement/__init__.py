"""Deciding which of ESPnet's definitions are unedited, and replacing those."""
