"""The triton backend's passes, partitioner and planners."""
