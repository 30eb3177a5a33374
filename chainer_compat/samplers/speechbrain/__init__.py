"""SpeechBrain's dataset, batch and loader, which `chainer_compat.samplers` exports."""
