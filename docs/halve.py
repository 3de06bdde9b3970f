def halve(x):
    if x.sum() < 0:
        x = -x
    while x.max() > 1:
        x = x / 2
    return x
