"""Operations: serving, health checks, backups and metrics."""
