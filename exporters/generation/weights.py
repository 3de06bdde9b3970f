Storage = object


def storage_for(job, steps, recorded):
    return lambda model: None
