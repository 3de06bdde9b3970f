class Target:
    pass
