def texts(found, kind=None):
    return [item.prompt for item in found.items if kind in (None, item.kind)]
