"""Look inside an engine, under stage names that are the same for every engine and family."""
