CONTROLLERS = {"default": None}
