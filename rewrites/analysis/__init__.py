"""What can be proven of a graph. Nothing here changes one."""
