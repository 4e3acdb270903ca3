"""Public data that Debian packages."""

import subprocess
from pathlib import Path


def unpack_debs(work: Path, *packages: str) -> Path:
    """Unpacks Debian packages without installing them, and returns their usr/share."""
    (work / "lists/partial").mkdir(parents=True)
    private = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"-o={option}" for option in private)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=work, check=True)
    for deb in sorted(work.glob("*.deb")):
        subprocess.run(["dpkg", "-x", deb, work], check=True)
    return work / "usr/share"
