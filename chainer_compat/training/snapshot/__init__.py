"""The snapshot file: its schema and its readers. This package does not depend on a Trainer."""
