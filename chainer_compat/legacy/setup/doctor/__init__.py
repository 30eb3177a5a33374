"""`chainer-compat doctor`: what prevents a recipe from running."""
