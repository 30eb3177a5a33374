"""Feature file formats. `reader` dispatches on `filetype` to one module for each format."""
