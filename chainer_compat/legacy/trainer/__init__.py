"""The hooks in Chainer's Trainer, and the job that runs around it."""

# Tells spawned ranks where their parent process stages model.json.
STAGING_VARIABLE = "CHAINER_COMPAT_DEFERRED_CONFIG"
