"""The `chainer-compat` command. Modules here import heavy libraries only inside functions."""
