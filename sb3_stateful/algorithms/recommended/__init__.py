"""Settings under which each algorithm learns most tasks. ``docs/getting-started.md`` gives their reasons."""
