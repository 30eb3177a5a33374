"""The loader's saved state: its schema, serialization and migration."""
