"""Where a run lives: a folder, any pyarrow file system, or memory."""
