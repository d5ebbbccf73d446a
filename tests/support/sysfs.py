"""A sysfs tree with RDMA ports, for RANKWATCH_SYSFS."""

UP, DOWN = "4: ACTIVE", "1: DOWN"


class FakePort:
    def __init__(self, root, device="mlx5_0", state=UP, **counters):
        self.folder = root / "class" / "infiniband" / device / "ports" / "1"
        for name in ("counters", "hw_counters"):
            (self.folder / name).mkdir(parents=True)
        self.write("state", state)
        for name, value in ({"link_downed": 0} | counters).items():
            self.write(f"counters/{name}", value)

    def write(self, name, value):
        """All at once, as the kernel's files change."""
        (self.folder / "new").write_text(f"{value}\n")
        (self.folder / "new").replace(self.folder / name)
