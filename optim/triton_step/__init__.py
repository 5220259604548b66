"""The step as one launch: multi-tensor tables and the kernel that walks them."""
