"""The engine: batching, its hooks and the fallback ladder. It names no layer. Everything here is private."""
