def choose(cfg, source, device):
    raise NotImplementedError
