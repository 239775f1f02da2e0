"""The reference agents. Each is a plugin, which is discovered through its entry point."""
