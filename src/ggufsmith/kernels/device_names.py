"""The devices that a value of --device lists. Importing this does not import torch."""


def listed_devices(device: str) -> list[str]:
    """Each device that a value from `device_named` lists: "cuda:0,1" gives ["cuda:0", "cuda:1"].

    Where torch sees no GPU, "cuda:all" gives ["cuda"], and opening that device says what is missing.
    """
    kind, _, indices = device.partition(":")
    if not indices:
        return [device]
    if indices != "all":
        return [f"{kind}:{index}" for index in indices.split(",")]

    import torch

    driver = getattr(torch, kind)
    count = driver.device_count() if driver.is_available() else 0
    return [f"{kind}:{index}" for index in range(count)] or [kind]
