"""A worker's work. It runs on a bare torch install, in a Ray actor or in the calling process."""
